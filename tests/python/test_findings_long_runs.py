"""Short events far into a run, which `check` reads through its roll-ups, and findings of a run that goes on."""

import itertools
import json
import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import steptape
from support.commands import BIN
from support.loops import batch_of, classifier, hits_of, loss_on, the_first, validate
from support.models import record

EVENTS = {  # None has the first step of a roll-up.
    "stale_gradients": range(2120, 2124),
    "wrong_mode": range(2190, 2200),
    "repeated_batch": range(2250, 2265),
    "zero_loss": range(2320, 2335),
    "loss_spike": range(2500, 2501),
    "dead_activation": range(2570, 2576),
}


@pytest.mark.slow
def test_no_finder_misses_a_short_event_in_a_long_run(path):
    def forward(m, x):
        return m.head(m.drop(m.act(m.body(x) - 99 * happens("dead_activation"))))

    def happens(event):
        return step in EVENTS[event]

    model = classifier(forward, act=nn.ReLU(), drop=nn.Dropout(0.1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    with record(path, model, optimizer, keep=None) as recording:
        for step in range(2700):
            if step == EVENTS["wrong_mode"].start:
                validate(model)
            model.train(not happens("wrong_mode"))
            if not happens("stale_gradients"):
                optimizer.zero_grad()
            loss = loss_on(model, batch_of(EVENTS["repeated_batch"].start - 1 if happens("repeated_batch") else step))
            loss = loss * (0 if happens("zero_loss") else 5 if happens("loss_spike") else 1)
            loss.backward()
            optimizer.step()
            recording.log("loss", loss.item())
    found = {hit.condition: hit.step for hit in steptape.open(path).check().hits}
    assert found == {condition: steps.start for condition, steps in EVENTS.items()}


@pytest.mark.slow
def test_a_second_epoch_is_healthy_although_the_end_of_the_first_was_not_read(path):
    loader = DataLoader(batch_of(0, 5000), batch_size=1)
    model = classifier()
    batches = itertools.islice(itertools.chain.from_iterable([loader] * 2), 5200)
    assert hits_of(path, model, batches=batches, optimizer=torch.optim.SGD(model.parameters()), level="modules") == []


@pytest.mark.parametrize(("syncs_until", "found"), [(3000, []), (1000, [("replica_drift", 1000)])])
def test_local_sgd_stays_healthy_where_steps_are_not_read(path, syncs_until, found):
    copies = steptape.Placement("B", range(2))
    for rank in range(2):
        with steptape.Recorder(path, rank=rank, world_size=2, run_id="job") as rec:
            for step in range(3000):
                with rec.step():
                    own = rank * (step % 8 != 7 or step >= syncs_until) / 2
                    weight = np.float32([step, own])
                    rec.gradient("w", np.float32([1, 2]))
                    rec.parameter("w", steptape.Part(weight, copies))
    assert [(hit.condition, hit.step) for hit in steptape.open(path).check().hits] == found


def test_drift_is_found_although_the_last_step_has_no_placement(path):
    """A script under `steptape record` drops its DDP wrapper before that step is closed."""
    for rank in range(2):
        with steptape.Recorder(path, rank=rank, world_size=2) as rec:
            for step in range(6):
                with rec.step():
                    weight, copies = np.float32([step, rank * (step > 1)]), steptape.Placement("B", range(2))
                    rec.gradient("w", np.float32([1, rank]))
                    rec.parameter("w", steptape.Part(weight, copies) if step < 5 else weight)
    assert [(hit.condition, hit.step) for hit in steptape.open(path).check().hits] == [("replica_drift", 2)]


def test_each_rank_has_its_own_spikes_and_why_takes_their_steps(path):
    for rank, spikes in enumerate([(30, 100), (30, 60)]):
        with steptape.Recorder(path, rank=rank, world_size=2, run_id="job") as rec:
            for step in range(200):
                with rec.step():
                    rec.log("loss", 1 + step % 3 / 100 + 20 ** (step / 30) * (step in spikes))
    trace = steptape.open(path)
    assert [(hit.step, hit.rank) for hit in trace.check().hits] == [(30, 0), (60, 1), (100, 0)]
    assert trace.why(step=60).chain[0].rank == 1


def test_what_may_mend_itself_must_last_while_the_run_goes_on(path):
    model = classifier(lambda m, x: m.head(m.body(x).detach()))
    with record(path, model, optimizer := torch.optim.Adam(model.parameters()), keep=None) as recording:
        for step in range(60):
            optimizer.zero_grad()
            loss_on(model, batch_of(step)).backward()
            optimizer.step()
            if step == 20:
                recording.flush()
                assert steptape.open(path).check().hits == []
        recording.flush()
        assert the_first(steptape.open(path).check().hits, "no_gradient").step == 0


def test_a_follower_announces_a_finding_before_the_run_ends(path):
    model = classifier()
    with record(path, model, optimizer := torch.optim.Adam(model.parameters()), keep=None) as recording:
        command = [BIN / "steptape", "check", path, "--follow", "--json"]
        follower = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        for step in range(6):
            loss_on(model, batch_of(step)).backward()
            optimizer.step()
        recording.flush()
        news = json.loads(follower.stdout.readline())
    verdict = json.loads(follower.communicate(timeout=60)[0])
    assert (news["condition"], news["step"], verdict["hit_count"], follower.returncode) == ("stale_gradients", 1, 1, 1)


@pytest.mark.parametrize(("resumes_at", "batches", "found"), [(10, 30, []), (0, 30, [10]), (0, 10, [])])
def test_a_resumed_run_that_begins_its_data_again(path, resumes_at, batches, found):
    model = classifier()
    optimizer = torch.optim.Adam(model.parameters())
    for start_step, seeds in ((0, range(10)), (10, range(resumes_at, resumes_at + 20))):
        with record(path, model, optimizer, keep=None, start_step=start_step):
            for seed in seeds:
                optimizer.zero_grad()
                loss_on(model, batch_of(seed % batches)).backward()
                optimizer.step()
    assert [hit.step for hit in steptape.open(path).check().hits if hit.condition == "repeated_batch"] == found
