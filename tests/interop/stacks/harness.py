"""What the programs of the training stacks share. Each takes the name of a variant, and then of scenarios.

"plain" notes what the library itself reports. "script" is the same for `steptape record`. "callback" uses Steptape's.
"forward", "backward", "update" and "rollout" plant a NaN in step BAD_STEP, and are recorded like "script". Several
scenarios run one after another in forked children, so that the libraries are imported once.
"""

import hashlib
import importlib
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

STEPS, BAD_STEP = 4, 2
BAD_CALL = 9  # Of a pass without gradients. The calls before it fill what is kept in full.
FAULTS = ("forward", "backward", "update", "rollout")
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Run:
    def __init__(self, variant, scenario):
        self.variant, self.scenario = variant, scenario
        self.is_plain = scenario == "plain"
        self.report = {"numbers": {}, "norms": []}
        self._updates = self._calls_without_gradients = 0
        self._updates_per_step = 1
        self._poison = torch.zeros(())
        torch.manual_seed(0)

    def callbacks(self, trainer):
        if self.scenario != "callback":
            return []
        return [importlib.import_module(f"steptape.torch.{trainer}").SteptapeCallback("callback", strict=True)]

    def join_ranks(self):
        store = f"file://{Path(f'store-{self.scenario}').absolute()}"
        dist.init_process_group("gloo", init_method=store, rank=RANK, world_size=WORLD)

    def note(self, name, value):
        self.report["numbers"].setdefault(name, []).append(float(value))

    def note_norms(self, gradients):
        self.report["norms"].append({name: g.double().norm().item() for name, g in gradients.items() if g is not None})

    def note_norms_at_updates(self, parameters):
        """As the optimizer gets them. `parameters` has the names that the trace should have."""
        parameters = dict(parameters)

        def note(optimizer, *_):
            own = {id(p) for group in optimizer.param_groups for p in group["params"]}
            self.note_norms({name: p.grad for name, p in parameters.items() if id(p) in own})

        if self.is_plain:
            register_optimizer_step_post_hook(note)  # By then a closure has run.

    def note_norms_of_engine(self, engine, module):
        """DeepSpeed gathers a gradient on request. It then scales all of them to its largest norm."""
        from deepspeed.utils import safe_get_full_grad

        step = engine.step

        def noting_step(*args, **kwargs):
            if engine.is_gradient_accumulation_boundary():
                whole = {name: safe_get_full_grad(p).double() for name, p in module.named_parameters()}
                norm = torch.stack([gradient.norm() for gradient in whole.values()]).norm()
                factor = min(1, engine.gradient_clipping() / (norm + 1e-6)) if engine.gradient_clipping() else 1
                self.note_norms({name: gradient * factor for name, gradient in whole.items()})
                self.note("grad_norm", norm)
            return step(*args, **kwargs)

        if self.is_plain:
            engine.step = noting_step

    def plant(self, *modules, updates_per_step=1):
        """The faults of the passes lie in these modules' outputs."""
        self._updates_per_step = updates_per_step
        if self.scenario in FAULTS:
            for module in modules:
                module.register_forward_hook(self._spoil_output)
            register_optimizer_step_pre_hook(self._spoil_update)
            register_optimizer_step_post_hook(self._count_update)

    def finish(self, parameters):
        digest = hashlib.sha256()
        for tensor in parameters:
            part = getattr(tensor, "ds_tensor", tensor)
            digest.update(part.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        Path(f"{self.scenario}-{RANK}.json").write_text(json.dumps(self.report | {"digest": digest.hexdigest()}))
        if dist.is_initialized():
            if self.scenario not in FAULTS:
                dist.barrier()  # Gloo may abort a rank whose peer has gone while it was still sending.
            dist.destroy_process_group()

    def _is_bad_step(self):
        return self._updates // self._updates_per_step == BAD_STEP

    def _count_update(self, *_):
        self._updates += 1
        self._poison.fill_(self._is_bad_step())

    def _spoil_update(self, optimizer, *_):
        for group in optimizer.param_groups if self.scenario == "update" and self._is_bad_step() else ():
            group["eps"] = float("nan")

    def _spoil_output(self, module, inputs, output):
        if not torch.is_grad_enabled():
            if self.scenario == "rollout" and self._updates >= BAD_STEP * self._updates_per_step:
                self._calls_without_gradients += 1
                if self._calls_without_gradients == BAD_CALL:
                    return torch.log(-1 - output.abs())  # rollout
            return output
        if self.scenario == "forward":
            return output + torch.log(1 - 2 * self._poison).to(output.dtype)  # forward
        if self.scenario == "backward":
            return output + 0 * torch.sqrt(output - output.detach() + (1 - self._poison).to(output.dtype))  # backward
        return output


def main(train):
    variant, *scenarios = sys.argv[1:]
    torch.set_num_threads(1)
    if len(scenarios) == 1:
        return train(Run(variant, scenarios[0]))
    for scenario in scenarios:
        if (child := os.fork()) == 0:
            if scenario in FAULTS:  # As `steptape record` starts it.
                os.environ |= {"STEPTAPE_RECORD": f"{os.getpid()}:{Path.cwd()}", "STEPTAPE_OUTPUT": scenario}
                importlib.import_module("steptape.torch")
            return train(Run(variant, scenario))
        if os.waitpid(child, 0)[1] and scenario not in FAULTS:
            sys.exit(f"{scenario} failed")
    return None


def deepspeed_config(stage, **more):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    # With small buckets and no persistent parameters, everything is really cut.
    zero = {"stage": stage, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    return {"zero_optimization": zero | {"stage3_param_persistence_threshold": 0}, **more}
