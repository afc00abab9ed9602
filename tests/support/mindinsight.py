"""The real MindInsight server, and a person's clicks as REST calls."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np

from support.commands import BIN, steptape_json, wait_for
from support.provided import provide

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self, workspace, debugger_port=None):
        self.port, self.debugger_port = free_port(), debugger_port or free_port()
        self.address = f"127.0.0.1:{self.debugger_port}"
        (workspace / "summaries").mkdir(parents=True)
        environment = os.environ | {
            "MINDINSIGHT_ENABLE_DEBUGGER": "True",
            "MINDINSIGHT_HOST": "127.0.0.1",
            "MINDINSIGHT_PORT": str(self.port),
            "MINDINSIGHT_DEBUGGER_PORT": str(self.debugger_port),
            "MINDINSIGHT_WORKSPACE": str(workspace),
            "MINDINSIGHT_SUMMARY_BASE_DIR": str(workspace / "summaries"),
            "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python",
        }
        gunicorn = Path(provide("mindinsight")) / "bin/gunicorn"
        log = workspace / "server.log"
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [
                    gunicorn,
                    "-b",
                    f"127.0.0.1:{self.port}",
                    "--threads",
                    "8",
                    "--timeout",
                    "0",
                    "mindinsight.backend.application:APP",
                ],
                env=environment,
                cwd=workspace,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

        def ready():
            assert self.process.poll() is None, log.read_text()
            with contextlib.suppress(OSError):
                return self.request("", {"session_type": "ONLINE"})

        wait_for(ready, "the server")

    def request(self, path, body=None, **query):
        url = f"http://127.0.0.1:{self.port}/v1/mindinsight/debugger/sessions{path}?{urllib.parse.urlencode(query)}"
        data = None if body is None else json.dumps(body).encode()
        try:
            with _DIRECT.open(urllib.request.Request(url, data), timeout=180) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{path}: {error.code} {error.read().decode()}") from None

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    @contextlib.contextmanager
    def replay(self, trace, *arguments):
        variables = {"MS_DEBUGGER_HOST": "127.0.0.1", "MS_DEBUGGER_PORT": str(self.debugger_port)}
        command = [BIN / "steptape", "replay", trace, "--json", "--timeout", "60", *map(str, arguments)]
        with subprocess.Popen(
            command,
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as client:
            try:
                first_line = client.stderr.readline()
                assert "connected" in first_line, first_line
                session = Session(self, client)
                session.settle()
                yield session
            finally:
                client.terminate()


class Session:
    def __init__(self, server, client=None):
        self.server = server
        self.client = client

    def get(self, path, **query):
        return self.server.request(f"/0/{path}", **{key: value for key, value in query.items() if value is not None})

    def post(self, path, **body):
        return self.server.request(f"/0/{path}", {key: value for key, value in body.items() if value is not None})

    def metadata(self):
        return self.post("retrieve", mode="all")["metadata"]

    def settle(self):
        """Waits for the client to be suspended, and returns its step and node."""

        def waiting():
            assert not self.client or self.client.poll() is None, self.client.stderr.read()
            return (metadata := self.metadata())["state"] == "waiting" and metadata

        metadata = wait_for(waiting, "a suspension")
        return metadata["step"], metadata["node_name"]

    def type(self, line):
        """Types at the client's prompt, and returns its answer."""
        print(line, file=self.client.stdin, flush=True)
        return json.loads(self.client.stdout.readline())

    def goto(self, place):
        assert self.type(f"goto {place}")["error"] is None
        return self.settle()

    def run_steps(self, steps=1):
        self.post("control", mode="continue", level="step", steps=steps)
        return self.settle()

    def run_to_end_of_step(self):
        """Goes on from each op that hits. Returns every stop."""
        stops = [self.run_steps()]
        while stops[-1][1]:
            stops.append(self.run_steps())
        return stops

    def run_node(self, name=None, graph=None):
        self.post("control", mode="continue", level="node", name=name, graph_name=graph)
        return self.settle()

    def recheck(self):
        self.post("recheck")
        self.settle()
        return self.hits()

    def watch(self, condition, **params):
        given = [{"name": name, "value": value} for name, value in params.items()]
        return self.post("create-watchpoint", condition={"id": condition, "params": given})["id"]

    def unwatch(self, watchpoint):
        self.post("delete-watchpoint", watch_point_id=watchpoint)

    def hits(self):
        """{(watchpoint, node, slot): (error code, {parameter: actual value})}, for this step so far."""
        reply = self.post("search-watchpoint-hits", group_condition={"limit": 100_000, "offset": 0})
        return {
            (hit["id"], node["node_name"], int(tensor["slot"])): (
                hit["error_code"],
                {p["name"]: p["actual_value"] for p in hit["watch_condition"]["params"] if p.get("actual_value")},
            )
            for node in reply.get("watch_point_hits", [])
            for tensor in node["tensors"]
            for hit in tensor["watch_points"]
        }

    def hits_by(self, trace_name):
        return {(watchpoint, trace_name(node), slot): hit for (watchpoint, node, slot), hit in self.hits().items()}

    def search(self, name=None, category=None, graph=None):
        def leaves(nodes):
            return [leaf for node in nodes for leaf in (leaves(node["nodes"]) if node["nodes"] else [node["name"]])]

        return leaves(self.get("search", name=name, node_category=category, graph_name=graph)["nodes"])

    def find(self, ending, graph=None):
        """The name that the server shows a node by, from the end of its name on the wire."""
        found = self.search(ending.rsplit("/", 1)[-1], graph=graph)
        return next(name for name in found if unfolded(name).endswith(f"/{ending}"))

    def history(self, node, graph=None):
        def answered():
            entries = self.post("tensor-history", name=node, graph_name=graph)["tensor_history"]
            return "dtype" in entries[0] and entries

        return wait_for(answered, f"the shape of {node}")

    def tensor(self, node, slot=0, *, prev=False, part=None, graph=None):
        shape = self.history(node, graph)[slot]["shape"]
        query = {"name": f"{node}:{slot}", "detail": "data", "graph_name": graph, "prev": "true" if prev else None}

        def cached():
            value = self.get("tensors", shape=part or f"[{','.join(':' * len(shape))}]", **query)["tensor_value"]
            return value["tensor_status"] == "cached" and value

        return wait_for(cached, f"the values of {node}")

    def values(self, node, slot=0, **options):
        text = json.dumps(self.tensor(node, slot, **options)["value"])
        return np.array(json.loads(re.sub(r'"(NaN|-?Infinity)"', r"\1", text)), dtype=np.float64)

    def statistics(self, node, slot=0):
        def answered():
            nodes = self.get("tensor-graphs", tensor_name=f"{node}:{slot}", graph_name="kernel_graph_0")["graph"][
                "nodes"
            ]
            return next(each for each in nodes if each["name"] == node)["slots"][slot].get("statistics")

        return wait_for(answered, f"the statistics of {node}")

    def finish(self):
        """Waits for the client to exit, and returns its status, its JSON and its messages."""
        output, messages = self.client.communicate(timeout=120)
        return self.client.returncode, output and json.loads(output), messages


def hits_of_check(trace, rules, step):
    """What `steptape check` finds in a step, in the form of Session.hits. Rule i is watchpoint i + 1, and may be ""."""
    watches = [argument for rule in rules if rule for argument in ("--watch", rule)]
    hits = {}
    for hit in steptape_json("check", trace, *watches, "--steps", step, status=1)["hits"]:
        name, _, slot = hit["tensor"].partition(":")
        call = f"#{hit['call']}" if hit["call"] else ""
        actual = {param["name"]: param["actual_value"] for param in hit["params"] if param["actual_value"]}
        hits[rules.index(hit["rule"]) + 1, name + call, int(slot or 0)] = (hit["error_code"], actual)
    return hits


def unfolded(name):
    """Without the scopes, such as Add[5]_0, into which the server folds siblings of one type."""
    return re.sub(r"/[^/]+\[\d+\]_\d+(?=/)", "", name)
