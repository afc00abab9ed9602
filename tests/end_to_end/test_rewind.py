"""Jumps and lost connections, against the real MindInsight server."""

import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.commands import BIN, steptape_command, wait_for
from support.mindinsight import Server, Session, free_port

pytestmark = pytest.mark.slow

ADD, RELU, WEIGHT = "Default/net/layer1/add", "Default/net/layer1/relu", "Default/net/layer1/net.layer1.weight"


@pytest.fixture(scope="module")
def trace(steptape_synth):
    return steptape_synth("steps 12\nnan on net.layer1/add at 3|7\ninf on net.layer1/relu at 7")


def assert_shows_end_of(step, session, trace):
    assert session.settle() == (step + 1, "")
    np.testing.assert_array_equal(session.values(RELU), trace.tensor("net.layer1/relu", step).values())
    np.testing.assert_array_equal(session.values(WEIGHT), trace.tensor("net.layer1.weight", step).values())
    before = trace.tensor("net.layer1.weight", step - 1 if step else "initial")
    np.testing.assert_array_equal(session.values(WEIGHT, prev=True), before.values())


def nodes_hit(session):
    return {node for _, node, _ in session.hits()}


def test_values_hits_and_watchpoints_are_right_after_each_jump(server, trace):
    with server.replay(trace.path, "--backend", "Ascend") as session:
        session.watch("tensor_overflow")
        assert session.run_steps(-1) == (4, "")
        assert session.run_steps(-1) == (8, "")
        assert nodes_hit(session) == {ADD, RELU}
        assert_shows_end_of(7, session, trace)

        for step, hits in [(6, set()), (3, {ADD}), (0, set())]:
            session.goto(step)
            assert_shows_end_of(step, session, trace)
            assert nodes_hit(session) == hits
        assert session.run_steps(-1) == (4, "")
        assert nodes_hit(session) == {ADD}

        assert session.goto("7 net.layer1/add") == (8, ADD)
        assert nodes_hit(session) == {ADD}
        np.testing.assert_array_equal(session.values(WEIGHT), trace.tensor("net.layer1.weight", 6).values())
        assert session.type("back 2") == {"step": 5, "op": None, "error": None}
        assert_shows_end_of(5, session, trace)
        assert session.goto("start") == (0, "")
        np.testing.assert_array_equal(session.values(WEIGHT), trace.tensor("net.layer1.weight", "initial").values())

        second = session.watch("tensor_range", range_start_inclusive=0, range_end_inclusive=1, range_percentage_gt=99)
        assert session.run_steps() == (1, "")
        assert (second, RELU, 0) in session.hits()
        assert "step 99" in session.type("goto 99")["error"]
        assert "goto STEP" in session.type("jump")["error"]
        assert_shows_end_of(0, session, trace)


def test_a_walk_of_jumps_and_runs_never_shows_a_wrong_value(server, trace):
    choices = random.Random(1)
    with server.replay(trace.path, "--backend", "Ascend") as session:
        session.watch("tensor_overflow")
        session.run_steps()
        for _ in range(8):
            for step in choices.choices(range(11), k=choices.randint(1, 3)):
                session.goto(step)
                assert_shows_end_of(step, session, trace)
                assert nodes_hit(session) == {3: {ADD}, 7: {ADD, RELU}}.get(step, set())
            session.unwatch(session.watch("tensor_all_zero", zero_percentage_ge=100))
            session.watch("tensor_too_large", max_gt=1e30) if step < 2 else None
            session.run_steps()
            assert_shows_end_of(step + 1, session, trace)


def test_a_jump_after_the_page_has_changed_its_watchpoints(server, trace):
    with server.replay(trace.path, "--backend", "Ascend") as session:
        deleted, kept = session.watch("tensor_overflow"), session.watch("tensor_overflow")
        session.run_steps()
        session.unwatch(deleted)
        added = session.watch("tensor_overflow")
        session.goto(3)
        assert set(session.hits()) == {(kept, ADD, 0)}
        assert set(session.recheck()) == {(kept, ADD, 0), (added, ADD, 0)}


def test_a_jump_while_the_page_keeps_asking_for_tensors(server, trace):
    with server.replay(trace.path, "--backend", "Ascend") as session, ThreadPoolExecutor(1) as keyboard:
        session.watch("tensor_overflow")
        for _ in range(3):
            session.run_steps(-1)
            assert nodes_hit(session)
            jump = keyboard.submit(session.type, "goto 1")
            while not jump.done():
                session.post("tensor-history", name=ADD)
                time.sleep(0.05)
            wait_for(lambda: session.settle() == (2, ""), "the jump")
            assert_shows_end_of(1, session, trace)
            assert nodes_hit(session) == set()


def test_more_jumps_than_the_server_has_threads_start_a_new_session(server, trace):
    with server.replay(trace.path) as session:
        for step in range(11, -1, -1):
            session.goto(step)
            assert_shows_end_of(step, session, trace)
        assert session.run_steps(2) == (3, "")
        session.client.terminate()
        assert "without its watchpoints" in session.finish()[2]


def test_a_jump_ends_a_run(server, trace):
    with server.replay(trace.path, "--fault", "slow(seconds=1) at 2-") as session:
        session.post("control", mode="continue", level="step", steps=-1)
        wait_for(lambda: session.metadata()["step"] >= 2, "the run")
        session.goto(1)
        assert_shows_end_of(1, session, trace)


def test_a_live_conversation_replays_without_the_server(server, trace, tmp_path):
    transcript = tmp_path / "session.txt"
    with server.replay(trace.path, "--transcript", transcript) as session:
        session.watch("tensor_overflow")
        assert session.run_steps(-1) == (4, ADD)
        session.values(ADD)
        session.statistics(ADD)
        session.goto(1)
        session.watch("weight_change_too_large", abs_mean_update_ratio_gt=1)
        session.run_steps()
        session.post("control", mode="terminate")
        assert session.finish()[0] == 0
    text = transcript.read_text()
    assert "* goto 1\n" in text
    assert str(server.debugger_port) not in text.split("SendTensor")[0]
    done = steptape_command("replay", trace.path, "--script", transcript, "--expect", transcript)
    assert "matches" in done.stdout


def test_it_waits_for_a_server_and_follows_it_through_a_restart(trace, tmp_path):
    port, transcript = free_port(), tmp_path / "session.txt"
    command = [BIN / "steptape", "replay", trace.path, "--json", "--connect", f"127.0.0.1:{port}", "--wait"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*command, "--transcript", transcript], text=True, **pipes) as client:
        try:
            assert "waiting for a debugger" in client.stderr.readline()
            for life, step in enumerate([0, 3]):
                server = Server(tmp_path / f"life{life}", port)
                try:
                    session = Session(server, client)
                    assert session.settle() == (step, "")
                    assert session.run_steps(3) == (step + 3, "")
                    assert_shows_end_of(step + 2, session, trace)
                finally:
                    server.kill()
        finally:
            client.terminate()
        status, result, messages = session.finish()
    assert (status, result["last_step"]) == (0, 5)
    assert "went away; waiting for it to come back" in messages
    assert transcript.read_text().count("< SendMetadata version_matched: true") == 2
