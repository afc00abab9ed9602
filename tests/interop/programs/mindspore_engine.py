"""Runs MindSpore's own offline watchpoint engine on a dump.

usage: mindspore_engine.py DUMP NET JOB.json ANSWER.json

The job has `iterations`, and `watchpoints`: each a `condition` number, `nodes`, and `parameters`, each of which is a
name and a value, or null if it is disabled. The answer has each hit, and the seconds that the checks took.
"""

import json
import sys
import time
from pathlib import Path

from mindspore.offline_debug.dbg_services import DbgServices, Parameter

dump, net, job_file, answer_file = sys.argv[1:]
job = json.loads(Path(job_file).read_text())
engine = DbgServices(dump_file_path=dump)
engine.initialize(net_name=net, is_sync_mode=True)
for number, watchpoint in enumerate(job["watchpoints"], 1):
    nodes = {name: {"rank_id": [0], "root_graph_id": [0], "is_output": True} for name in watchpoint["nodes"]}
    parameters = [Parameter(name, value is None, float(value or 0)) for name, value in watchpoint["parameters"]]
    engine.add_watchpoint(number, watchpoint["condition"], nodes, parameters)

began = time.perf_counter()
found = {iteration: engine.check_watchpoints(iteration) for iteration in job["iterations"]}
seconds = time.perf_counter() - began
hits = [
    {
        "watchpoint": hit.watchpoint_id - 1,
        "step": iteration,
        "node": hit.name,
        "slot": hit.slot,
        "error_code": hit.error_code,
        "params": {each.name: each.actual_value for each in hit.parameters if each.hit},
    }
    for iteration, of_iteration in found.items()
    for hit in of_iteration
]
Path(answer_file).write_text(json.dumps({"hits": hits, "seconds": seconds}))
