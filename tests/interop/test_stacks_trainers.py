"""Hugging Face's trainers and TRL's, as unchanged scripts and through the callback."""

import pytest

from support.scripts import verdict
from support.stacks import BAD_STEP, AllRuns, Promises, Stack

STACKS = [
    Stack("trainers", "sft", "backward", has_callback=True, rollout="evaluation", rollout_step=BAD_STEP - 1),
    Stack("trainers", "dpo", "update", has_callback=True),
    Stack("trainers", "grpo", "forward", has_callback=True, rollout="generation"),
    Stack("trainers", "mixtral", "backward", has_callback=True),
    Stack("trainers", "compiled", "forward", has_callback=True),
    Stack("trainers", "with_deepspeed", "update", ranks=2, has_callback=True),
]


@pytest.fixture(scope="module")
def all_runs(tmp_path_factory):
    return AllRuns(STACKS, tmp_path_factory)


class TestTrainers(Promises):
    @pytest.fixture(params=STACKS, ids=str)
    def runs(self, request, all_runs):
        return all_runs[request.param.variant]


def test_the_passes_of_grpo_are_told_apart(all_runs):
    step = all_runs["grpo"].trace().step(1)
    embeddings = [op.graph for op in step.ops if op.name.endswith("embed_tokens") and op.phase == "forward"]
    assert embeddings == ["generation"] * 4 + ["no_grad"] * (len(embeddings) - 6) + [""] * 2
    assert ("no_grad" in embeddings, step.thinned) == (True, {"generation": 8})


def test_the_reference_model_has_the_scripts_name_for_it(all_runs):
    names = all_runs["dpo"].trace().names
    assert {"model.norm.weight", "ref_model.model.norm.weight"} <= set(names)


def test_why_follows_the_loss_through_what_fed_it(all_runs):
    chain = verdict(all_runs["grpo"].folder / "forward", "loss", verb="why")["chain"]
    assert {link["phase"] for link in chain} == {"forward"}
    assert chain[-1]["source_text"].endswith("# forward")
