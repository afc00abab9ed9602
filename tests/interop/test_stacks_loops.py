"""Lightning, DeepSpeed, Stable-Baselines3, diffusers and a GAN."""

import pytest

from support.stacks import BAD_STEP, STEPS, AllRuns, Promises, Stack

EVALUATES = {"rollout": "evaluation", "rollout_step": BAD_STEP - 1}
STACKS = [
    Stack("lightning_fits", "ddp", "forward", ranks=2, has_callback=True, **EVALUATES),
    Stack("lightning_fits", "deepspeed", "backward", ranks=2, has_callback=True, **EVALUATES),
    Stack("zero", "2-bf16", "update", ranks=2, tolerance=1e-2),
    Stack("zero", "3", "forward", ranks=2),
    Stack("loops", "ppo", "backward", rollout="rollout"),
    Stack("loops", "diffusion", "update", **EVALUATES),
    Stack("loops", "gan", "forward", **EVALUATES),
]


@pytest.fixture(scope="module")
def all_runs(tmp_path_factory):
    return AllRuns(STACKS, tmp_path_factory)


class TestLoops(Promises):
    @pytest.fixture(params=STACKS, ids=str)
    def runs(self, request, all_runs):
        return all_runs[request.param.variant]


@pytest.mark.parametrize("variant", ["2-bf16", "3"])
def test_the_shards_of_zero_read_as_deepspeed_gathers_them(all_runs, variant):
    trace, expected = all_runs[variant].trace(), all_runs[variant].reports("plain")[0]["wholes"]
    assert {name: trace.tensor(name, STEPS[-1]).summary.l2 for name in expected} == pytest.approx(expected, rel=1e-5)
    assert [trace.tensor(name, 0).shape for name in ("0.weight", "0.weight.master", "0.weight.grad")] == [(13, 5)] * 3
    assert not [name for name in trace.names if ".group0.param" in name]


def test_ppo_has_its_first_rollout(all_runs):
    step = all_runs["ppo"].trace().step(0)
    assert [op.graph for op in step.ops if op.name == "ActorCriticPolicy"] == ["rollout"] * 4
    assert step.thinned["rollout"] >= 28


def test_ema_weights_are_a_later_write(all_runs):
    swapped_in, restored = all_runs["diffusion"].trace().tensors(3, "conv_in.weight.written")
    assert "copy_(" in swapped_in.place.source_text
    assert swapped_in.place.user_source_text == "ema.copy_to(unet.parameters())"
    assert restored.summary == all_runs["diffusion"].trace().tensor("conv_in.weight", 3).summary != swapped_in.summary
