"""One attempt of a made-up job, as the JSON of the first argument describes it. The second is the trace."""

import ctypes
import json
import os
import signal
import sys
import time

import numpy as np

import steptape

plan = json.loads(sys.argv[1])
random = np.random.default_rng(0)


def end():
    time.sleep(0.1)
    match plan["ending"]:
        case "exception":
            raise RuntimeError("out of data")
        case "segv":
            ctypes.string_at(0)
        case "_exit":
            os._exit(1)
        case name:
            os.kill(os.getpid(), getattr(signal, name))
            time.sleep(60)


signal.signal(signal.SIGINT, signal.default_int_handler)
with steptape.Recorder(sys.argv[2], start_step=plan["first"], budget=plan["budget"]) as rec:
    for number in range(plan["first"], plan["last"] + 1):
        ends = number == plan["last"] and plan["ending"] != "finish"
        with rec.step():
            rec.op("mask", type="Mask", outputs=np.array([0, -np.inf]))
            for layer in range(40):
                rec.op(f"fc{layer}", outputs=random.normal(size=4))
            value = float(plan["value"]) if number == plan["bad_step"] else 1.0
            rec.op("head", type="Dense", source="net.py:7", outputs=np.array([value]))
            rec.log("loss", value)
            if ends and plan["inside_step"]:
                end()
        if ends:
            end()
