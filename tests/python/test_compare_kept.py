"""`compare` without execution: the profile of the error by layer, from kept values alone."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import steptape
from support.commands import steptape_command, steptape_json
from support.gpt2_port import BUGS, Port, reference, tokens
from support.models import Calls, record, small_model, train_step


def run(path, model, *batches, **options):
    with torch.no_grad(), record(path, model, **options):
        for batch in batches or [tokens()]:
            model(batch)
    return path


def silent(a, b, *flags):
    report = steptape_json("compare", a, b, *flags, status=3)
    assert (report["verdict"], report["reason"], report["jump"]) == ("undecided", "kept_values", None)
    assert "no jump above rounding" in report["message"]
    assert "equivalent" not in " ".join([report["message"], *report["details"]])
    return report


def suspects(a, b):
    report = steptape_json("compare", a, b, status=1)
    assert (report["verdict"], report["executed"]) == ("different", False)
    assert report["profile"][report["jump"]]["name"] == report["suspects"]["b"][0]["tensor"]
    return report["suspects"]["b"][0]["tensor"], report["suspects"]["a"][0]["tensor"]


def median_error(a, b):
    a, b = (np.asarray(x, dtype=float).reshape(-1, x.shape[-1]) for x in (a, b))
    errors = np.linalg.norm(a - b, axis=1) / np.maximum(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
    return np.sort(errors)[(len(errors) - 1) // 2]


def test_a_correct_port_shows_no_jump(tmp_path, level):
    report = silent(run(tmp_path / "a", reference()), run(tmp_path / "b", Port(reference())))
    pairs = {row["name"]: row["a"]["tensor"] for row in report["profile"]}
    assert pairs.items() >= {*BUGS.values(), ("places", "transformer.wpe"), ("stages.3", "transformer.h.3")}
    assert 0 < report["error"] < 2e-6
    assert "--rerunnable" in report["details"][-1]


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_in_a_port_is_found_in_its_layer(tmp_path, level, bug):
    a, b = run(tmp_path / "a", reference()), run(tmp_path / "b", Port(reference(), bug))
    assert suspects(a, b) == BUGS[bug]
    assert suspects(b, a) == BUGS[bug][::-1]


def test_the_errors_are_those_that_numpy_gives(tmp_path):
    models, outputs, batch = (reference(), Port(reference(), "gelu")), {}, tokens(3, 100)
    for side, model in zip("ab", models, strict=True):
        for name, module in model.named_modules():
            module.register_forward_hook(lambda _, __, output, key=(side, name): outputs.update({key: output}))
        run(tmp_path / side, model, batch)
    report = steptape_json("compare", tmp_path / "a", tmp_path / "b", status=1)
    before = float(np.finfo("f").eps)
    for row in report["profile"][:-1]:
        expected = median_error(outputs["a", row["a"]["tensor"]], outputs["b", row["name"]])
        assert (row["error"], row["jump"]) == pytest.approx((expected, expected / before), rel=1e-9)
        before = max(before, expected)
    assert report["error"] == pytest.approx(median_error(outputs["a", ""].logits, outputs["b", ""]), rel=1e-9)

    said = steptape_command("compare", tmp_path / "a", tmp_path / "b", status=1).stdout
    assert "->  stages.2.bend" in said
    assert "self.bend(" in said
    assert "stages.0.merge" not in said
    assert "stages.0.merge" in steptape_command("compare", tmp_path / "a", tmp_path / "b", "--all", status=1).stdout


@pytest.mark.parametrize("way", ["bfloat16", "float16", "float64", "autocast"])
def test_another_precision_is_no_jump_and_hides_no_large_bug(tmp_path, level, way):
    a = run(tmp_path / "a", reference())
    for name, bug in (("healthy", None), ("spoiled", "transpose")):
        with torch.autocast("cpu", torch.bfloat16, enabled=way == "autocast"):
            run(tmp_path / name, Port(reference(), bug).to(getattr(torch, way.replace("autocast", "float32"))))
    silent(a, tmp_path / "healthy")
    assert suspects(a, tmp_path / "spoiled") == BUGS["transpose"]


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 3}
    settings = transformers.LlamaConfig(vocab_size=101, initializer_range=0.1, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(settings).eval()


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize(("batch", "length"), [(1, 12), (2, 12), (1, 300), (2, 300)])
def test_a_cache_against_none(tmp_path, batch, length):
    model, ids, prompt = llama(), tokens(batch, length), length - 3
    whole = run(tmp_path / "whole", model, ids)
    for name in ("cached", "shifted"):
        with torch.no_grad(), record(tmp_path / name, model):
            cache = model(ids[:, :prompt], use_cache=True).past_key_values
            for i in range(prompt, length):
                place = torch.tensor([[0 if name == "shifted" else i]])
                model(ids[:, i : i + 1], past_key_values=cache, use_cache=True, position_ids=place)
    report = silent(whole, tmp_path / "cached")
    assert len(report["profile"]) > 40
    assert report["error"] < 1e-5
    if (batch, length) != (2, 300):  # Its rows are in another order, and too many to search for each.
        assert suspects(whole, tmp_path / "shifted")[0].startswith(("model.rotary_emb", "model.layers.0.self_attn"))


def test_micro_batches_and_padding(tmp_path):
    ids = tokens(4, 10)
    whole = run(tmp_path / "whole", reference(), ids)
    silent(whole, run(tmp_path / "halves", Port(reference()), *ids.chunk(2)))
    silent(whole, run(tmp_path / "padded", Port(reference()), nn.functional.pad(ids, (0, 22))))
    assert suspects(whole, run(tmp_path / "spoiled", Port(reference(), "gelu"), *ids.chunk(2))) == BUGS["gelu"]


def test_layers_that_hold_the_same_in_another_order_make_no_jump(tmp_path):
    model = llama()
    permuted = copy.deepcopy(model)
    order = torch.randperm(96)
    mlp = permuted.model.layers[1].mlp
    mlp.gate_proj.weight.data, mlp.up_proj.weight.data = mlp.gate_proj.weight[order], mlp.up_proj.weight[order]
    mlp.down_proj.weight.data = mlp.down_proj.weight[:, order]
    a = run(tmp_path / "a", model)
    assert "leaves out 3 layers" in " ".join(silent(a, run(tmp_path / "b", permuted))["details"])
    permuted.model.layers[2].self_attn.q_proj.weight.data *= 1.01
    assert suspects(a, run(tmp_path / "c", permuted))[0] == "model.layers.2.self_attn.q_proj"


def test_a_jump_counts_though_later_layers_dilute_it(tmp_path):
    values, noise = np.random.default_rng(0).normal(size=(2, 12, 20, 64))
    errors = [0.01, 0.03, 0.01, 0.01, 0.01, 0.01, 0.8, 0.15, 0.12, 0.08, 0.06, 0.05]
    exact = {f"layer{i}": layer.astype("e") for i, layer in enumerate(values)}
    noisy = {f"layer{i}": (values[i] + error * noise[i]).astype("e") for i, error in enumerate(errors)}
    exact["layer0"] = torch.from_numpy(values[0]).bfloat16()
    assert suspects(record_arrays(tmp_path / "a", exact), record_arrays(tmp_path / "b", noisy))[0] == "layer6"


def test_other_batches_are_named(tmp_path):
    a, b = run(tmp_path / "a", reference()), run(tmp_path / "b", Port(reference()), tokens(seed=2))
    assert "batches differ" in " ".join(steptape_json("compare", a, b, status=1)["details"])
    assert "batches differ" not in " ".join(silent(a, run(tmp_path / "c", Port(reference())))["details"])


def test_only_the_results_are_kept(tmp_path):
    a = run(tmp_path / "a", reference(), keep="GPT2LMHeadModel")
    assert len(silent(a, run(tmp_path / "b", Port(reference()), keep="Port"))["profile"]) == 1
    assert suspects(a, run(tmp_path / "c", Port(reference(), "gelu"), keep="Port")) == ("Port", "GPT2LMHeadModel")


def test_without_values_it_says_what_to_record(tmp_path):
    a, b = run(tmp_path / "a", reference()), run(tmp_path / "b", Port(reference()), keep=[])
    report = steptape_json("compare", a, b, status=3)
    assert (report["verdict"], report["reason"], report["profile"]) == ("undecided", "no_results", [])
    assert "B kept no values" in report["message"]
    assert all(flag in " ".join(report["details"]) for flag in ("--rerunnable", "--keep"))
    assert "step 7" in steptape_command("compare", a, b, "--step", 7, status=3).stderr
    steptape_command("compare", a, status=2)
    steptape_command("compare", a, tmp_path / "none", status=2)


def test_runs_that_train_are_profiled_in_one_step(tmp_path):
    for name, rate in (("a", 0.1), ("b", 0.5)):
        model, optimizer = small_model()
        optimizer.param_groups[0]["lr"] = rate
        with record(tmp_path / name, model, optimizer, rerunnable=True):
            for _ in range(3):
                train_step(model, optimizer)
    a, b = tmp_path / "a", tmp_path / "b"
    assert silent(a, b, "--no-execute")["steps"] == {"a": [0], "b": [0]}
    assert steptape_json("compare", a, b, "--no-execute", "--steps", "1-2", status=1)["steps"] == {"a": [1], "b": [1]}
    report = steptape_json("compare", a, b, "--no-execute", "--steps-a", 0, "--steps-b", 2, status=1)
    assert report["steps"] == {"a": [0], "b": [2]}


def record_arrays(path, arrays):
    with steptape.Recorder(path, keep="*") as recorder, recorder.step():
        for name, values in arrays.items():
            recorder.op(name, outputs=values)
    return path


def mlp_in_numpy(model, x, slope=0.0):
    arrays = {}
    for i, layer in enumerate(model[::2]):
        arrays[f"product{i}"] = x = x @ layer.weight.detach().numpy().T  # PyTorch's run has nothing like it.
        arrays[f"sum{i}"] = x = x + layer.bias.detach().numpy()
        arrays[f"rectified{i}"] = x = np.where(x > 0, x, x * np.float32(slope if i == 1 else 0))
    return arrays


def test_numpy_against_pytorch_and_an_import(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(40, 40), nn.ReLU()))), torch.randn(9, 40)
    a = run(tmp_path / "a", model, x)
    healthy, leaky = mlp_in_numpy(model, x.numpy()), mlp_in_numpy(model, x.numpy(), 0.01)
    assert len(silent(a, record_arrays(tmp_path / "healthy", healthy))["profile"]) == 8
    assert suspects(a, record_arrays(tmp_path / "leaky", leaky)) == ("rectified1", "3")

    np.savez(tmp_path / "arrays.npz", **{f"{i:02}_{name}": values for i, (name, values) in enumerate(leaky.items())})
    steptape_command("import", tmp_path / "arrays.npz", "-o", tmp_path / "imported")
    assert suspects(a, tmp_path / "imported") == ("05_rectified1", "3")


def test_a_layer_that_only_resembles_another_makes_no_jump(tmp_path):
    first, second, third, bias = np.random.default_rng(0).normal(size=(4, 6, 16)).astype("f")
    a = record_arrays(tmp_path / "a", {"x": first, "biased": second + bias / 100, "y": third, "z": third * 2})
    b = record_arrays(tmp_path / "b", {"p": first, "unbiased": second, "q": third, "r": third * 2})
    assert [row["name"] for row in silent(a, b)["profile"]] == ["p", "q", "r"]


def test_masks_and_nans(tmp_path):
    first, scores, last = np.random.default_rng(0).normal(size=(3, 8, 8)).astype("f")
    hidden = np.triu(np.ones((8, 8), bool), 1)

    def trace(name, mask, spoil=0.0):
        result = last.copy()
        result[3, 3] += spoil
        return record_arrays(tmp_path / name, {"x": first, "scores": np.where(hidden, mask, scores), "y": result})

    a = trace("a", np.float32(-np.inf))
    assert [row["error"] for row in silent(a, trace("b", np.finfo("f").min))["profile"]] == [0, 0, 0]
    report = steptape_json("compare", a, trace("c", np.float32(-np.inf), np.nan), status=1)
    assert (report["profile"][-1]["error"], report["suspects"]["b"][0]["tensor"]) == ("inf", "y")
    silent(tmp_path / "c", tmp_path / "c")


def test_channels_first_against_channels_last(tmp_path):
    torch.manual_seed(0)
    layers = {"first": nn.Conv2d(3, 8, 3), "second": nn.Conv2d(8, 16, 3), "third": nn.Conv2d(16, 5, 1)}
    model, x = Calls(lambda self, x: self.third(self.second(self.first(x))), **layers), torch.randn(2, 3, 14, 11)
    a = run(tmp_path / "a", model, x)
    for name, gain in (("healthy", 1), ("spoiled", 1.01)):
        arrays, y = {}, x
        for i, layer in enumerate(layers.values()):
            y = layer(y).detach() * (gain if i == 1 else 1)
            arrays[f"conv{i}"] = y.permute(0, 2, 3, 1).numpy()
        record_arrays(tmp_path / name, arrays)
    assert [row["error"] for row in silent(a, tmp_path / "healthy")["profile"]] == [0, 0, 0]
    assert suspects(tmp_path / "spoiled", a) == ("second", "conv1")
