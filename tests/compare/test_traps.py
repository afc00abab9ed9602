"""What executing in float64 could get wrong, each with the honest answer."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import steptape.torch
from support import viewer_ports
from support.comparing import assert_blames, assert_same, compare_calls, compare_traces

GENERATOR = torch.Generator().manual_seed(4)
X, ROUTER, EXPERTS = (torch.randn(shape, generator=GENERATOR) for shape in [(400, 12), (12, 6), (6, 12, 12)])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def in_both_dtypes(folder, function, narrow=torch.bfloat16):
    return compare_calls(folder, lambda: function(torch.float32), lambda: function(narrow))


def routed(dtype, how, gain=1.0):
    x, experts = X.to(dtype), EXPERTS.to(dtype)
    chosen = torch.argmax(x @ ROUTER.to(dtype), 1)
    if how == "gather":
        return torch.einsum("ni,nio->no", x, experts[chosen]) * gain
    if how == "tolist":
        return torch.stack([row @ experts[expert] for row, expert in zip(x, chosen.tolist(), strict=True)])
    result = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        (rows,) = torch.where(chosen == number)
        result.index_copy_(0, rows, x[rows] @ expert)
    return result


def test_a_flip_that_stays_in_tensors_is_made_anew_and_named(tmp_path):
    assert not torch.equal((X @ ROUTER).argmax(1), (X.bfloat16() @ ROUTER.bfloat16()).argmax(1))
    report = in_both_dtypes(tmp_path, lambda dtype: routed(dtype, "gather"))
    assert_same(report)
    assert "Rounding flips a decision in B's aten::argmax" in str(report)


def test_a_bug_after_such_a_flip_is_still_found(tmp_path):
    report = compare_calls(
        tmp_path, lambda: routed(torch.float32, "gather"), lambda: routed(torch.bfloat16, "gather", 1.001)
    )
    assert_blames(report, "* gain")


@pytest.mark.parametrize("how", ["where", "tolist"])
def test_a_flip_that_the_script_acts_on(tmp_path, how):
    report = in_both_dtypes(tmp_path, lambda dtype: routed(dtype, how))
    assert (report.verdict, report.reason) == ("undecided", "decision")
    assert "aten::argmax" in report.message


def test_a_flip_in_a_metric_excuses_no_bug(tmp_path):
    def scored(dtype, gain):
        scores = X.to(dtype) @ ROUTER.to(dtype)
        (scores.argmax(1) == 0).sum().item()
        return torch.tanh(scores * gain)

    assert_blames(
        compare_calls(tmp_path, lambda: scored(torch.float32, 0.3), lambda: scored(torch.bfloat16, 0.31)), "* gain"
    )


def test_exact_ties(tmp_path):
    scores = torch.ones(400, 50)
    by_topk, by_sort = (lambda: scores.topk(3).indices), (lambda: scores.sort(stable=True).indices[:, :3])
    assert not torch.equal(by_topk().sort().values, by_sort())
    report = compare_calls(tmp_path, lambda: X[by_topk()].sin().sum(1), lambda: X[by_sort()].sin().sum(1))
    assert (report.verdict, report.reason) == ("undecided", "tie")


def test_a_wrong_choice_without_ties(tmp_path):
    scores = torch.randn(400, 50)
    report = compare_calls(
        tmp_path,
        lambda: X[scores.topk(3).indices].sin().sum(1),
        lambda: X[scores.sort(stable=True).indices[:, :3]].sin().sum(1),
    )
    assert_blames(report, "scores.sort(")


def test_a_number_that_comes_back_from_item(tmp_path):
    def clipped(dtype):
        x = X.to(dtype).tanh()
        return x * (2 / (x.norm().item() + 1e-6))

    report = in_both_dtypes(tmp_path, clipped)
    assert (report.verdict, report.reason) == ("undecided", "scalar")
    assert "item()" in report.message


def test_a_float32_from_item_is_followed_into_float64(tmp_path):
    assert_same(compare_calls(tmp_path, lambda: X / X.norm(), lambda: X / X.norm().item()))


def test_a_tie_excuses_no_wrong_value(tmp_path):
    calls = (lambda gain=gain: (X - 2).relu().amax(1).exp() * gain for gain in (1.1, 1.2))
    assert_blames(compare_calls(tmp_path, *calls), "* gain")


def test_a_logged_number_excuses_no_typed_constant(tmp_path):
    def logged(dtype, gain):
        x = X.to(dtype).tanh()
        x.norm().item()
        return x * gain

    assert_blames(
        compare_calls(tmp_path, lambda: logged(torch.float32, 0.3), lambda: logged(torch.bfloat16, 0.3001)), "* gain"
    )


def frequencies(way):
    shares = torch.arange(12) / 12
    return 500.0**-shares if way == "power" else torch.exp(shares * -math.log(500))


def angles(way):
    return torch.outer(torch.arange(400.0), frequencies(way))


def test_tables_that_are_built_in_the_call(tmp_path):
    assert_same(compare_calls(tmp_path, lambda: X * angles("power").cos(), lambda: X * angles("exp").cos()))


def test_tables_that_differ_in_their_last_bits(tmp_path):
    a, b = angles("power"), angles("exp")
    assert not torch.equal(a, b)
    report = compare_calls(tmp_path, lambda: X * a.cos(), lambda: X * b.cos())
    assert_same(report)
    assert "only the last bits" in str(report)


@pytest.mark.parametrize("gain", [1, 1 + 1e-9])
def test_a_table_that_only_one_run_builds_beforehand_hides_nothing(tmp_path, gain):
    table = angles("power").cos()
    report = compare_calls(tmp_path, lambda: (X * angles("power").cos()).tanh(), lambda: (X * table).tanh() * gain)
    assert_same(report) if gain == 1 else assert_blames(report, "* gain")


def test_a_complex_table_against_its_cosines_and_sines(tmp_path):
    table, pairs = torch.polar(torch.ones(()), angles("power")[:30]), torch.randn(30, 12, 2)

    def written_out():
        (x, y), turned = pairs.unbind(2), angles("power")[:30].clone()
        return torch.stack([x * turned.cos() - y * turned.sin(), x * turned.sin() + y * turned.cos()], 2)

    assert_same(compare_calls(tmp_path, written_out, lambda: torch.view_as_complex(pairs) * table))


def test_a_table_that_is_never_read_changes_nothing(tmp_path):
    models = nn.Identity(), nn.Identity()
    models[1].register_buffer("unused", angles("power").cos())
    assert_same(compare_calls(tmp_path, *(lambda model=model: model(X * angles("power").cos()) for model in models)))


@pytest.mark.parametrize("shared_rows", [0, 380])
def test_tables_whose_rounding_has_grown_are_named(tmp_path, shared_rows):
    a, b = angles("power").cos(), angles("exp").cos()
    b[:shared_rows] = a[:shared_rows]
    report = compare_calls(tmp_path, lambda: (X * a).tanh(), lambda: (X * b).tanh())
    assert (report.verdict, report.reason) == ("undecided", "rounded_input")
    assert "test_traps.py" in report.message
    assert "inside the recorded call" in report.message


def test_a_wrong_table(tmp_path):
    a, b = angles("power").cos(), (1.01 * angles("power")).cos()
    report = compare_calls(tmp_path, lambda: (X * a).tanh(), lambda: (X * b).tanh())
    assert_blames(report, "X * b")
    assert "does not have the numbers of B's tensor" in str(report)


def test_masks_of_minus_infinity_and_of_the_lowest_number(tmp_path):
    hidden = X.roll(1) > 0.8
    calls = (lambda low=low: X.sin().masked_fill(hidden, low).softmax(1) for low in (-math.inf, torch.finfo().min))
    assert_same(compare_calls(tmp_path, *calls))


def test_an_epsilon_that_follows_the_dtype_is_another_program(tmp_path):
    report = in_both_dtypes(tmp_path, lambda dtype: X.to(dtype) / (X.to(dtype).std() + torch.finfo(dtype).eps))
    assert_blames(report, "finfo(dtype).eps")
    assert [float(report.constants[0].a), float(report.constants[0].b)] == [2.0**-23, 2.0**-7]


LOW_RANK = X[:9, :2] @ ROUTER[:2]


@pytest.mark.parametrize(
    ("by_default", "spelled_out"),
    [
        (lambda: torch.rms_norm(X / 1e3, [12]), lambda: torch.rms_norm(X / 1e3, [12], eps=2.0**-23)),
        (lambda: X.half().relu().log().nan_to_num(), lambda: X.half().relu().log().clamp(min=-65504)),
        (lambda: torch.linalg.pinv(LOW_RANK), lambda: torch.linalg.pinv(LOW_RANK, rtol=1e-4)),
        (
            lambda: torch.linalg.lstsq(LOW_RANK, X[:9], driver="gelsd").solution,
            lambda: torch.linalg.pinv(LOW_RANK, rtol=1e-4) @ X[:9],
        ),
    ],
)
def test_a_default_that_follows_the_dtype_stays_what_the_run_had(tmp_path, by_default, spelled_out):
    assert_same(compare_calls(tmp_path, by_default, spelled_out))


def test_such_a_default_is_named_where_it_differs(tmp_path):
    report = compare_calls(tmp_path, nn.RMSNorm(12), nn.RMSNorm(12, 1e-6), X)
    assert [float(report.constants[0].a), float(report.constants[0].b)] == [2.0**-23, 1e-6]


def by_products(x):
    squares = x.square().sum(1)
    return (squares + squares[:, None] - 2 * x @ x.T).clamp(min=0).sqrt()


@pytest.mark.parametrize("gain", [1, 1 + 1e-5])
@pytest.mark.parametrize("prepare", [lambda x: x, torch.tanh])
@pytest.mark.parametrize("distances", [lambda x: torch.cdist(x, x), by_products])
def test_the_root_of_a_difference_that_cancels(tmp_path, distances, prepare, gain):
    def by_differences(x):
        return (x[:, None] - x).norm(dim=2) * gain

    report = compare_calls(tmp_path, lambda x: distances(prepare(x)), lambda x: by_differences(prepare(x)), X[:60])
    assert report.verdict == ("equivalent" if gain == 1 else "different"), report


def test_a_tiny_bug_beside_the_gradient_of_a_maximum(tmp_path):
    def gradient(gain):
        x = X.clone().requires_grad_()
        return torch.autograd.grad((x.sin().amax(1) * gain).exp().sum() + x.amax(1).sin().sum(), x)

    assert_blames(compare_calls(tmp_path, lambda: gradient(0.3), lambda: gradient(0.3 + 2e-11)), "* gain")


@pytest.mark.parametrize("gain", [1, 1.001])
def test_biases_that_are_fused_head_by_head_in_16_bits(tmp_path, gain):
    biases = [torch.randn(12) for _ in range(3)]
    fused = torch.stack([bias.view(3, 4) for bias in biases], 1).flatten().bfloat16()

    def from_fused():
        query, key, value = (X.bfloat16() + bias.flatten() for bias in fused.view(3, 3, 4).unbind(1))
        return (query * key * gain).sigmoid() * value

    report = compare_calls(
        tmp_path, lambda: ((X + biases[0]) * (X + biases[1])).sigmoid() * (X + biases[2]), from_fused
    )
    assert_same(report) if gain == 1 else assert_blames(report, "* gain")


def test_an_overflow_is_said_first(tmp_path):
    def normed(dtype):
        x = X.to(dtype) * 200
        return x * torch.rsqrt(x.pow(2).mean(1, keepdim=True))

    report = in_both_dtypes(tmp_path, normed, torch.float16)
    assert_same(report)
    assert report.message.startswith("Precision does harm: B's aten::pow")
    assert "overflows in float16" in report.message
    assert report.error > 0.1


def test_the_profile_goes_on_past_an_overflow(tmp_path):
    reference, port = viewer_ports.record_both(tmp_path, dtype=torch.float16, gain=1e3, rerunnable=True)
    report = compare_traces(reference.path, port.path)
    assert len(report.profile) == len(compare_traces(reference.path, reference.path).profile)
    assert next(row.name for row in report.profile if math.isinf(row.error)) == report.harm[0].scope


def test_positions_in_bfloat16_are_said_first(tmp_path):
    report = in_both_dtypes(tmp_path, lambda dtype: torch.arange(1500).to(dtype).float().sin())
    assert_same(report)
    assert report.message.startswith("Precision does harm: B's aten::_to_copy")
    assert report.error_sources[0].op_type == "aten::sin"


def test_few_positions_and_a_mask_in_16_bits_do_no_harm(tmp_path):
    def attended(dtype):
        mask = torch.full((400, 12), torch.finfo().min).triu(1).to(dtype)
        return (X.to(dtype) + mask + torch.arange(12).to(dtype) / 8).softmax(1)

    for dtype in (torch.float16, torch.bfloat16):
        report = in_both_dtypes(tmp_path / str(dtype), attended, dtype)
        assert_same(report)
        assert not report.harm


def test_updates_that_round_away(tmp_path):
    def step(dtype):
        torch.manual_seed(0)
        model = nn.Linear(12, 12).to(dtype)

        def call():
            model(X.to(dtype)).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=1e-5).step()

        return call

    report = compare_calls(tmp_path, step(torch.float32), step(torch.bfloat16))
    assert_same(report)
    assert "updates are too small for bfloat16" in report.message


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, transposes):
        context.x, context.transposes = x, transposes
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        result = context.x.T @ gradient
        return None, result.T if context.transposes else result, None


class Square(nn.Module):
    def __init__(self, transposes):
        super().__init__()
        self.weight, self.transposes = nn.Parameter(EXPERTS[0].clone()), transposes

    def forward(self, x):
        return Product.apply(x, self.weight, self.transposes).tanh().mean()


def test_a_gradient_with_the_right_numbers_in_the_wrong_places(tmp_path):
    right, wrong = Square(False), Square(True)
    report = compare_calls(tmp_path, lambda: right(X).backward(), lambda: wrong(X).backward())
    assert report.verdict == "different"
    assert "the gradients" in report.message


@pytest.mark.parametrize("change", [torch.Tensor.t, lambda y: y.flip(0), lambda y: y[:1].expand_as(y)])
def test_an_output_with_the_right_numbers_in_the_wrong_places(tmp_path, change):
    report = compare_calls(tmp_path, lambda: EXPERTS[0].exp(), lambda: change(EXPERTS[0].exp()))
    assert report.verdict == "different"


def test_outputs_in_another_layout(tmp_path):
    images = torch.randn(2, 3, 4, 5)
    assert_same(compare_calls(tmp_path / "1", images.exp, lambda: images.permute(0, 2, 3, 1).exp()))
    assert_same(compare_calls(tmp_path / "2", images.exp, lambda: images.flatten(1).exp()))
    assert_same(compare_calls(tmp_path / "3", images.exp, lambda: [each.exp() for each in images]))


def test_one_right_output_does_not_vouch_for_the_others(tmp_path):
    report = compare_calls(tmp_path, lambda: X[:3].exp(), lambda: [X[0].exp(), X[1].exp(), X[2].exp() * 1.001])
    assert_blames(report, "1.001")


def test_a_returned_gradient_that_should_be_zero(tmp_path):
    def gradients(softmax):
        weight, shift = ROUTER.clone().requires_grad_(), torch.ones(1, requires_grad=True)
        return torch.autograd.grad(softmax(X @ weight + shift)[:, 0].sum(), [weight, shift])

    written_out = lambda y: y.exp() / y.exp().sum(1, keepdim=True)  # noqa: E731
    assert_same(compare_calls(tmp_path, lambda: gradients(nn.Softmax(1)), lambda: gradients(written_out)))


@pytest.mark.parametrize(
    ("rounds", "rate", "verdict"), [(70, 3.95, "undecided"), (4, 3.95, "equivalent"), (4, 3.951, "different")]
)
def test_chaos(tmp_path, rounds, rate, verdict):
    def iterated(update):
        x = X.sigmoid()
        for _ in range(rounds):
            x = update(x)
        return x

    report = compare_calls(
        tmp_path, lambda: iterated(lambda x: 3.95 * (1 - x) * x), lambda: iterated(lambda x: rate * (x - x**2))
    )
    assert (report.verdict, report.reason) == (verdict, "chaos" if verdict == "undecided" else None)


def test_a_difference_that_no_input_reaches(tmp_path):
    report = compare_calls(tmp_path, X.exp, lambda: X.clamp(max=20).exp())
    assert_same(report)
    assert "equivalent on these inputs" in report.message


@torch.library.custom_op("steptape_tests::opaque_tanh", mutates_args=())
def opaque_tanh(x: torch.Tensor, gain: float) -> torch.Tensor:
    return torch.from_numpy(np.tanh(x.numpy() * np.float32(gain)))


@pytest.mark.parametrize("gain", [1.0, 1.01])
def test_a_custom_op_is_known_only_to_its_rounding(tmp_path, gain):
    report = compare_calls(tmp_path, lambda: (X @ ROUTER).tanh().exp(), lambda: opaque_tanh(X @ ROUTER, gain).exp())
    if gain == 1:
        assert (report.verdict, report.reason) == ("undecided", "not_executed")
        assert "opaque_tanh" in report.message
    else:
        assert_blames(report, "opaque_tanh(")


def test_a_detour_through_numpy(tmp_path):
    report = compare_calls(tmp_path, lambda: X.tanh().exp(), lambda: torch.from_numpy(np.tanh(X.numpy())).exp())
    assert report.verdict != "different"
    report = compare_calls(
        tmp_path, lambda: X.sin().tanh().exp(), lambda: torch.from_numpy(np.tanh(X.sin().numpy())).exp()
    )
    assert (report.verdict, report.reason) == ("undecided", "rounded_input")


@pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel")
@pytest.mark.parametrize("is_faulty_here", [False, True])
def test_a_faulty_kernel(tmp_path, is_faulty_here):
    model = nn.Sequential(nn.Linear(12, 12), nn.SiLU(), nn.Linear(12, 3))
    with steptape.torch.record(tmp_path / "a", model, rerunnable=True):
        model(X)
    library = torch.library.Library("aten", "IMPL")
    try:
        library.impl("silu", lambda x: x * torch.sigmoid(x) * (1.01 if x.dtype is torch.float32 else 1), "CPU")
        with steptape.torch.record(tmp_path / "b", model, rerunnable=True):
            model(X)
        if not is_faulty_here:
            library._destroy()
        report = (
            compare_traces(tmp_path / "b", tmp_path / "b")
            if is_faulty_here
            else compare_traces(tmp_path / "a", tmp_path / "b")
        )
    finally:
        library._destroy()
    assert report.verdict == "different"
    assert report.suspects.b[0].op_type == "aten::silu"
    assert report.gap < 1e-12
    assert ("gives the same result here" in report.message) == is_faulty_here


def test_sums_that_cancel_are_no_faulty_kernel(tmp_path):
    def centred(dtype):
        x = X.to(dtype) + 100
        return [(x - x.mean()).sum(), (x - x.mean(0)).sum(0), x.cumsum(0), torch.linalg.svdvals(x.float())]

    assert in_both_dtypes(tmp_path, centred).verdict == "equivalent"


def test_results_that_are_all_nan_decide_nothing(tmp_path):
    report = compare_calls(tmp_path, lambda: (-X.exp()).sqrt(), lambda: (-X.exp()).log())
    assert (report.verdict, report.reason) == ("undecided", "no_results")


@pytest.mark.parametrize("how", ["index_copy_", "scatter_", "beta"])
def test_stale_numbers_in_uninitialised_memory_are_no_table(tmp_path, how):
    x, weight = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))
    stale, rows = (x @ weight).flip(0).numpy(), torch.arange(8)

    def with_scratch_memory():
        scratch = torch.empty(8, 8)
        scratch.numpy()[:] = stale  # The allocator may give the memory of such a result again.
        if how == "beta":
            return torch.addmm(scratch, x, weight, beta=0).tanh()
        return getattr(scratch, how)(0, rows[:, None].expand(8, 8) if how == "scatter_" else rows, x @ weight).tanh()

    assert_same(compare_calls(tmp_path, lambda: (x @ weight).tanh(), with_scratch_memory))


def test_a_cache_that_was_filled_beforehand_is_a_rounded_input(tmp_path):
    x, scale = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))
    cache = torch.cat([(x * scale)[:7], torch.zeros(1, 8)])

    def whole():
        return torch.cat([x[:7] * scale[:7], x[7:] * scale[7:]]).cumsum(0)

    def cached():
        return cache.index_copy_(0, torch.tensor([7]), x[7:] * scale[7:]).cumsum(0)

    assert compare_calls(tmp_path, whole, cached).reason == "rounded_input"
