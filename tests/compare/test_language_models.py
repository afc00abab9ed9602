"""Pairs of language models: each healthy pair is equivalent, and each planted bug gets its line."""

import pytest
import torch
import transformers
from torch.nn import functional

import steptape.torch
from compare.implementations import Port, gpt2, llama, logits_and_gradients, text
from support.comparing import assert_blames, assert_same, compare_calls, compare_traces

pytestmark = pytest.mark.slow
IDS = text(2, 11)
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def against_port(folder, bug, dtype=torch.float32):
    original = gpt2()
    port = Port(original, bug).to(dtype)
    return compare_calls(folder, logits_and_gradients(original, IDS), logits_and_gradients(port, IDS))


@DTYPES
def test_a_port_with_other_names_layouts_and_kernels(tmp_path, dtype):
    report = against_port(tmp_path, None, dtype)
    assert_same(report)
    original = gpt2()
    expected, got = original(IDS).logits.double(), Port(original).to(dtype)(IDS).double()
    assert [result.name for result in report.results] == ["output Call", "the gradients of step 0"]
    assert report.results[0].error == pytest.approx(((expected - got).norm() / expected.norm()).item(), rel=0.01)
    assert {source.dtype for source in report.error_sources} == {str(dtype).removeprefix("torch.")}
    layers = {row.name.partition(".")[2]: row.a.tensor.partition(".")[2] for row in report.profile}
    assert layers["layers.2.contract"].startswith("transformer.h.2.mlp")
    assert not report.harm


@DTYPES
@pytest.mark.parametrize(
    ("bug", "line", "constant"),
    [
        ("erf", "functional.gelu(", "'none'"),
        ("eps", "self.norm_b(x)", "1e-06"),
        ("no scale", "scaled_dot_product_attention(", "1.0"),
        ("not transposed", "self.merge(", None),
        ("permuted heads", "each(normed)", None),
    ],
)
def test_a_bug_in_the_port(tmp_path, dtype, bug, line, constant):
    report = against_port(tmp_path, bug, dtype)
    assert_blames(report, line, scope="layers.1")
    assert ".h.1" in report.suspects.a[0].scope
    assert "layers.1" in report.profile[report.jump].name
    assert constant is None or constant in [each.b for each in report.constants]


@pytest.mark.parametrize(
    ("bug", "value"), [("tensor constant", "0.7978845834732056"), ("typed constant", "0.79788456")]
)
def test_a_rounded_constant_is_a_difference_and_both_are_printed(tmp_path, bug, value):
    report = against_port(tmp_path, bug)
    assert_blames(report, "torch.tanh(root", scope="layers.1")
    assert (report.constants[0].a, report.constants[0].b) == ("0.7978845608028654", value)
    assert "One is the other, rounded." in str(report)


def test_eager_attention_against_sdpa(tmp_path):
    assert_same(compare_calls(tmp_path, *(logits_and_gradients(llama(kind), IDS) for kind in ("eager", "sdpa"))))


def test_a_scale_that_is_off_by_a_thousandth(tmp_path):
    wrong = llama()
    wrong.model.layers[1].self_attn.scaling *= 1.001
    report = compare_calls(tmp_path, logits_and_gradients(llama("eager"), IDS), logits_and_gradients(wrong, IDS))
    assert_blames(report, "scaled_dot_product_attention", scope="layers.1.self_attn")
    assert [float(report.constants[0].a), float(report.constants[0].b)] == pytest.approx([8**-0.5, 1.001 * 8**-0.5])


def test_autocast(tmp_path):
    calls = logits_and_gradients(llama("eager"), IDS), logits_and_gradients(llama(), IDS, torch.bfloat16)
    report = compare_calls(tmp_path, *calls)
    assert_same(report)
    assert 1e-3 < report.error < 0.1
    assert {source.side for source in report.error_sources} == {"b"}
    assert "bfloat16" in {source.dtype for source in report.error_sources}


def test_a_model_that_was_cast_names_its_rounded_buffers(tmp_path):
    report = compare_calls(
        tmp_path, logits_and_gradients(llama("eager"), IDS), logits_and_gradients(llama().bfloat16(), IDS)
    )
    assert_same(report)
    assert any("rounded to bfloat16" in line and "rotary_emb.inv_freq" in line for line in report.details)


def test_an_epsilon_under_the_noise_of_bfloat16(tmp_path):
    wrong = llama().bfloat16()
    wrong.model.layers[1].post_attention_layernorm.variance_epsilon = 1e-5
    report = compare_calls(tmp_path, logits_and_gradients(llama("eager"), IDS), logits_and_gradients(wrong, IDS))
    assert_blames(report, "variance_epsilon", scope="layers.1.post_attention_layernorm")
    assert (report.constants[0].a, report.constants[0].b) == ("1e-06", "1e-05")
    assert report.gap < report.error


@DTYPES
@pytest.mark.parametrize("shift", [0, 1])
def test_a_cache_against_none_with_one_step_for_each_call(tmp_path, dtype, shift):
    ids, model = text(1, 9), llama()
    with torch.no_grad(), steptape.torch.record(tmp_path / "a", model, rerunnable=True):
        model(ids, use_cache=False)
    with torch.no_grad(), steptape.torch.record(tmp_path / "b", model.to(dtype), rerunnable=True):
        model(ids[:, :5], cache=(cache := transformers.DynamicCache()))
        for n in range(5, 9):
            positions = torch.tensor([[n - shift]])
            model(ids[:, n : n + 1], cache=cache, position_ids=positions)
    report = compare_traces(tmp_path / "a", tmp_path / "b")
    assert (report.steps.a, report.steps.b) == ([0], [0, 1, 2, 3, 4])
    if shift:
        assert_blames(report, "position_ids=positions", fed=True)
        assert report.suspects.b[0].step == 1
    else:
        assert_same(report)


@pytest.mark.parametrize(("make", "are_positions_wrong"), [(gpt2, False), (gpt2, True), (llama, False), (llama, True)])
def test_left_padding_against_single_prompts(tmp_path, make, are_positions_wrong):
    model, ids = make(), text(2, 9)
    mask = torch.ones_like(ids)
    mask[1, :3] = 0

    def padded():
        positions = torch.arange(9).repeat(2, 1) if are_positions_wrong else (mask.cumsum(1) - 1).relu()
        return model(ids * mask, attention_mask=mask, position_ids=positions).logits

    report = compare_calls(tmp_path, lambda: [model(ids[:1]).logits, model(ids[1:, 3:]).logits], padded)
    if are_positions_wrong and make is gpt2:
        assert_blames(report, "positions = ", fed=True)
    else:  # Rotary angles are relative, so a shift of all positions changes nothing.
        assert_same(report)
        assert "on these inputs" in report.message


def test_what_two_kernels_leave_at_padded_positions_does_not_count(tmp_path):
    ids = text(2, 9)
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    calls = (lambda model=model: model(ids, attention_mask=mask).logits for model in (llama("eager"), llama()))
    report = compare_calls(tmp_path, *calls)
    assert_same(report)
    assert "padding" in str(report)


def train(path, model, parts, *, averages_means=False, decay=0.01, steps=4):
    labels = IDS.roll(1, 1)
    labels[0, 2:] = -100
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=decay, foreach=parts > 1)
    with steptape.torch.record(path, model, optimizer, rerunnable=True):
        for _ in range(steps):
            optimizer.zero_grad()
            for ids, wanted in zip(IDS.chunk(parts), labels.chunk(parts), strict=True):
                total = functional.cross_entropy(model(ids).logits.mT, wanted, reduction="sum")
                loss = total / (parts * (wanted >= 0).sum() if averages_means else (labels >= 0).sum())
                loss.backward()
            optimizer.step()
    return path


@pytest.mark.parametrize("make", [gpt2, llama])
def test_accumulation_against_one_batch(tmp_path, make):
    """The gradient of GPT-2's key bias is zero but for rounding, and Adam divides it by its own size."""
    whole = train(tmp_path / "whole", make(), 1)
    report = compare_traces(whole, train(tmp_path / "parts", make(), 2))
    assert_same(report)
    assert "the weights after step 3" in [result.name for result in report.results]
    report = compare_traces(whole, train(tmp_path / "means", make(), 2, averages_means=True))
    assert_blames(report, "loss = total /", side="a")
    assert_blames(report, "loss = total /", fed=True)
    assert "the gradients of step 0" in report.message


def test_another_weight_decay(tmp_path):
    report = compare_traces(train(tmp_path / "a", llama(), 1), train(tmp_path / "b", llama(), 2, decay=0.02))
    assert_blames(report, "optimizer.step()")
    assert "the weights after step 0" in report.message
    assert [float(report.constants[0].a), float(report.constants[0].b)] == pytest.approx([1 - 1e-4, 1 - 2e-4])


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(context, x, is_wrong):
        context.save_for_backward(x)
        context.is_wrong = is_wrong
        return x / (1 + torch.exp(-x))

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        gate = torch.sigmoid(x)
        slope = gate * (1 + x * (gate if context.is_wrong else 1 - gate))
        return slope * gradient, None


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_backward_pass_written_by_hand(tmp_path, is_wrong):
    model = llama()
    model.model.layers[1].mlp.act_fn.forward = lambda x: Silu.apply(x, is_wrong)
    report = compare_calls(tmp_path, logits_and_gradients(llama("eager"), IDS), logits_and_gradients(model, IDS))
    assert_blames(report, "slope = gate") if is_wrong else assert_same(report)


@pytest.mark.parametrize("seed", [0, 1])
def test_dropout_takes_the_recorded_masks(tmp_path, seed):
    def seeded(kind, seed):
        call = logits_and_gradients(llama(kind, attention_dropout=0.2).train(), IDS)
        return lambda: torch.manual_seed(seed) and call()

    report = compare_calls(tmp_path, seeded("eager", 0), seeded("sdpa", seed))
    if seed:
        assert_blames(report, "dropout", scope="layers.0.self_attn", side="a")
        assert "draws random numbers that B does not" in str(report)
    else:
        assert_same(report)
