"""Exports that a model loads strictly, and imports of what save_pretrained writes."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import steptape
from support.commands import steptape_command
from support.importing import imported, same
from support.models import Calls, record

INDEX = "model.safetensors.index.json"


def llama(seed=0, *, tied=False):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=tied, **sizes))


def exported(path, model, loss, **options):
    optimizer = torch.optim.AdamW(model.parameters())
    with record(path, model, optimizer, **options):
        for _ in range(2):
            loss().backward()
            optimizer.step()
    steptape_command("export", path, "--format", "safetensors", "-o", path.with_suffix(".safetensors"))
    return safetensors.torch.load_file(path.with_suffix(".safetensors"))


@pytest.mark.parametrize(("tied", "level"), [(True, "ops"), (False, "modules")])
def test_a_llama_loads_its_export(path, tied, level):
    model, fresh, ids = llama(tied=tied), llama(1, tied=tied), torch.arange(8)[None]
    loaded = exported(path, model, lambda: model(ids, labels=ids).loss, keep="parameters", level=level)
    fresh.load_state_dict(loaded, strict=True)
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_shared_modules_and_shared_buffers(path, tmp_path):
    block = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model = Calls(lambda self, x: self.again(self.once(x)) * self.scratch, once=block, again=block)
    model.register_buffer("scratch", torch.rand(3), persistent=False)
    block.register_buffer("table", model.scratch)
    block.register_buffer("cache", torch.rand(3), persistent=False)
    model.row = nn.Parameter(block[0].weight.data[0])
    loaded = exported(path, model, lambda: model(torch.randn(4, 3)).square().sum(), keep=["parameters", "state"])
    torch.testing.assert_close(loaded, dict(model.state_dict()), rtol=0, atol=0)

    steptape.open(path).export(tmp_path / "asked", format="safetensors", tensors="once.cache")
    assert list(safetensors.torch.load_file(tmp_path / "asked")) == ["once.cache"]


def save(model, folder, *, renamed=False, **options):
    """Returns the shards. Other tools than transformers name theirs after layers."""
    model.save_pretrained(folder, max_shard_size="10KB", **options)
    if renamed:
        index = json.loads((folder / INDEX).read_text())
        names = {old: f"layers-{n}.safetensors" for n, old in enumerate(sorted(set(index["weight_map"].values())))}
        for old, new in names.items():
            (folder / old).rename(folder / new)
        index["weight_map"] = {tensor: names[old] for tensor, old in index["weight_map"].items()}
        (folder / INDEX).write_text(json.dumps(index))
    return sorted(folder.glob("*.safetensors"))


def assert_holds(trace, step, model):
    tensors, expected = trace.tensors(step), model.state_dict()
    assert sorted(tensor.name for tensor in tensors) == sorted(expected)
    assert all(same(tensor.values(), expected[tensor.name].numpy()) for tensor in tensors)


@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize("named", ["folder", "index", "shards", "all files"])
def test_a_pretrained_folder_is_one_step(tmp_path, path, renamed, named):
    folder, model = tmp_path / "llama", llama()
    shards = save(model, folder, renamed=renamed)
    sources = {"folder": [folder], "index": [folder / INDEX], "shards": shards, "all files": [*folder.iterdir()]}
    trace, causes, _ = imported(path, *sources[named])
    assert (len(shards) > 2, trace.steps, causes) == (True, [0], {})
    assert_holds(trace, 0, model)


def test_a_series_of_folders_with_a_variant_and_a_model_card(tmp_path, path):
    models = {step: llama(step) for step in (50, 100)}
    for step, model in models.items():
        save(model, tmp_path / f"out/checkpoint-{step}", variant="ema")
        torch.save({}, tmp_path / f"out/checkpoint-{step}/training_args.bin")
    (tmp_path / "out/README.md").write_text("A model")
    trace, _, notes = imported(path, tmp_path / "out")
    assert (trace.steps, "holds no tensors" in notes[0]) == ([50, 100], True)
    assert_holds(trace, 100, models[100])


@pytest.mark.parametrize("renamed", [False, True])
def test_a_missing_shard_is_named(tmp_path, path, renamed):
    gone = save(llama(), tmp_path / "llama", renamed=renamed)[-1]
    gone.unlink()
    trace, causes, _ = imported(path, tmp_path / "llama", status=1)
    assert (trace.steps, causes) == ([0], {gone.name: "its checkpoint's index lists it, but it is missing"})
    assert gone.name in steptape_command("check", path, "--watch", "nan", status=3).stdout


def test_a_shard_that_lacks_a_tensor_and_an_index_that_is_cut(tmp_path, path):
    shard = save(llama(), tmp_path / "llama")[0]
    tensors = safetensors.torch.load(shard.read_bytes())
    lost, _ = tensors.popitem()
    safetensors.torch.save_file(tensors, shard)
    _, causes, _ = imported(path, tmp_path / "llama", status=1)
    assert causes == {shard.name: f"it lacks 1 tensor that its index lists, first {lost}"}

    (tmp_path / "llama" / INDEX).write_text('{"weight_map": {')
    _, causes, _ = imported(tmp_path / "cut", tmp_path / "llama", status=1)
    assert causes == {INDEX: "it is cut short, or is no index with a weight_map"}
