"""Gradients, updates and running statistics, however a function or a run gets to them."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import steptape.torch
from support.comparing import assert_blames, assert_same, compare_calls, compare_traces

X = torch.randn(6, 8, generator=torch.Generator().manual_seed(6))


def network(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 3), *more)


def steps_of(model, update, count=1):
    def call():
        for _ in range(count):
            model.zero_grad()
            model(X).square().mean().backward()
            update()

    return call


def test_one_model_that_both_functions_train(tmp_path):
    model = network()
    updates = [torch.optim.SGD(model.parameters(), lr=0.1, foreach=each).step for each in (False, True)]
    assert_same(compare_calls(tmp_path, *(steps_of(model, update) for update in updates)))


def test_a_tensor_that_no_module_holds(tmp_path):
    def with_slope(slope):
        return lambda x: (x.detach() + slope * (x - x.detach())).sin().sum().backward()

    x = X.clone().requires_grad_()
    assert_same(compare_calls(tmp_path / "1", lambda x: x.sin().sum().backward(), with_slope(1.0), x))
    assert_blames(compare_calls(tmp_path / "2", with_slope(1.0), with_slope(1.01), x), "slope *")


def test_a_model_whose_forward_is_called_directly(tmp_path):
    def with_rate(rate):
        model = network()[0]
        return lambda: (model.forward(X).square().mean().backward(), torch.optim.SGD(model.parameters(), rate).step())[
            0
        ]

    assert "the weights after" in compare_calls(tmp_path, with_rate(0.1), with_rate(0.11)).message


def test_an_update_from_autograd_grad(tmp_path):
    def with_rate(rate):
        model = network()

        def call():
            gradients = torch.autograd.grad(model(X).square().mean(), [*model.parameters()])
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.data -= rate * gradient

        return call

    assert_blames(compare_calls(tmp_path, with_rate(0.1), with_rate(0.11)), "rate * gradient")


@pytest.mark.parametrize("has_backward", [False, True])
def test_running_statistics(tmp_path, has_backward):
    def call_of(**options):
        model = network(nn.BatchNorm1d(3, **options))
        return steps_of(model, lambda: None) if has_backward else lambda: model(X)

    report = compare_calls(tmp_path / "1", call_of(momentum=0.1), call_of(momentum=0.2))
    assert_blames(report, "model(X)")
    assert (report.constants[0].name, report.constants[0].b) == ("momentum", "0.2")
    assert compare_calls(tmp_path / "2", call_of(), call_of(track_running_stats=False)).reason == "other_weights"


def test_a_frozen_weight_is_a_difference_whatever_else_lies_unused(tmp_path):
    whole, frozen = network(), network()
    frozen[0].weight.requires_grad_(False)
    frozen[1].unused = nn.Parameter(torch.randn(300, 300))
    report = compare_calls(tmp_path, steps_of(whole, lambda: None), steps_of(frozen, lambda: None))
    assert report.verdict == "different"


def test_sparse_gradients_are_not_passed_over(tmp_path):
    dense = nn.Embedding(9, 4)
    sparse = nn.Embedding.from_pretrained(dense.weight.detach().clone(), freeze=False, sparse=True)
    calls = (
        lambda table=table: (y := table(torch.arange(3)).sin(), y.sum().backward())[0] for table in (dense, sparse)
    )
    assert compare_calls(tmp_path, *calls).reason == "not_executed"


@pytest.mark.parametrize("scale", [2.0**8, 2.0**40])
def test_a_gradient_scaler_with_clipping(tmp_path, scale):
    def call_of(is_scaled):
        model, scaler = network(), torch.amp.GradScaler("cpu", scale, enabled=is_scaled)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def call():
            with torch.autocast("cpu", torch.float16, enabled=is_scaled):
                loss = model(X).float().square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()

        return call

    report = compare_calls(tmp_path, call_of(False), call_of(True))
    if scale < 1e9:
        assert_same(report)
    else:  # The scaler skips the update.
        assert (report.reason, "overflows in float16" in report.harm[0].message) == ("decision", True)


def test_an_epsilon_is_located_through_updates_that_keep_only_signs(tmp_path):
    right, wrong = network(), network()
    wrong[1].eps = 1e-6
    calls = (steps_of(model, torch.optim.Adam(model.parameters()).step, 3) for model in (right, wrong))
    report = compare_calls(tmp_path, *calls)
    assert (report.suspects.b[0].op_type, report.suspects.b[0].call) == ("aten::native_layer_norm", 0)


class Velocity(torch.optim.Optimizer):
    def __init__(self, parameters, lr, momentum):
        super().__init__(parameters, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            velocity = self.state[parameter].setdefault("velocity", torch.zeros_like(parameter))
            parameter += velocity.mul_(self.defaults["momentum"]).sub_(self.defaults["lr"] * parameter.grad)


def train(path, kind=torch.optim.SGD, fails_in=None, **options):
    model = network()
    optimizer = kind(model.parameters(), lr=0.1, momentum=0.9)
    with steptape.torch.record(path, model, optimizer, **{"rerunnable": True} | options):
        for step in range(4):
            optimizer.zero_grad()
            model(X).square().mean().backward()
            assert step != fails_in
            optimizer.step()
    return path


def test_two_forms_of_momentum(tmp_path):
    assert_same(compare_traces(train(tmp_path / "a"), train(tmp_path / "b", Velocity)))


def test_steps_are_paired_by_their_numbers(tmp_path):
    whole, late = train(tmp_path / "a"), train(tmp_path / "b", rerunnable="2-3")
    report = compare_traces(whole, late, None, [2, 3])
    assert_same(report)
    assert report.steps.a == [2, 3]
    report = compare_traces(whole, whole, [0, 2], [0, 2])
    assert_same(report)
    assert not report.harm


def test_a_step_that_an_exception_cut_short_is_left_out(tmp_path):
    with pytest.raises(AssertionError):
        train(tmp_path / "b", fails_in=2)
    report = compare_traces(train(tmp_path / "a"), tmp_path / "b")
    assert (report.verdict, report.reason, report.steps.b) == ("undecided", "ended_early", [0, 1])
    assert "An exception cut step 2 of B short" in str(report)
    assert "--steps 0-1" in report.message
    assert steptape.compare(tmp_path / "a", tmp_path / "b", steps="0-1").verdict == "equivalent"


def test_a_backward_pass_that_one_function_lacks(tmp_path):
    layer = network()[0]

    def by_autograd():
        (loss := layer(X).square().sum()).backward()
        return loss

    report = compare_calls(tmp_path / "1", by_autograd, lambda: layer(X).square().sum())
    assert (report.verdict, report.reason) == ("undecided", "other_weights")
    assert_same(
        compare_calls(tmp_path / "2", lambda: (by_autograd(), layer.weight.grad)[1], lambda: 2 * layer(X).T @ X)
    )


class Codebook(nn.Module):
    def __init__(self, decay, start):
        super().__init__()
        self.decay = decay
        self.register_buffer("codes", start.clone())

    def forward(self, x):
        y = (x @ self.codes.T + x[:, :6]).tanh()
        if self.decay:
            self.codes.copy_(self.decay * self.codes + (1 - self.decay) * x.sin())
        return y


@pytest.mark.parametrize("start", [X.cos(), torch.zeros(6, 8)])
def test_a_matrix_that_the_forward_pass_updates(tmp_path, start):
    assert_same(compare_calls(tmp_path / "1", Codebook(0.9, start), Codebook(0.9, start), X))
    assert_blames(compare_calls(tmp_path / "2", Codebook(0.9, start), Codebook(0.8, start), X), "self.decay *")
    report = compare_calls(tmp_path / "3", Codebook(0.9, start), Codebook(0, start), X)
    assert report.reason == "other_weights" if start.any() else "Only A fills" in str(report)


class Cached(nn.Module):
    def __init__(self, cache, scale):
        super().__init__()
        self.scale = scale
        self.register_buffer("cache", cache)

    def forward(self, x):
        self.cache[: len(x)] = x.sin() * self.scale
        return self.cache[: len(x)].cumsum(0) / self.scale


def test_a_cache_is_judged_by_the_outputs_that_read_it(tmp_path):
    assert_same(compare_calls(tmp_path / "1", Cached(torch.zeros(9, 8), 1), Cached(torch.zeros(9, 8), 3), X))
    assert_same(compare_calls(tmp_path / "2", lambda x: x.sin().cumsum(0), Cached(torch.randn(9, 8), 3), X))


def by_lerp(average, weight, decay):
    swa_utils.get_ema_multi_avg_fn(decay)([average], [weight], None)


def by_difference(average, weight, decay):
    average.sub_((1 - decay) * (average - weight))


def by_scaling(average, weight, decay):
    average.mul_(decay).add_(weight, alpha=1 - decay)


def by_copy(average, weight, decay):
    average.copy_(decay * average + (1 - decay) * weight)


def averaging(how, decay=0.9, width=8):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    averages = [each.detach().clone() for each in model.parameters()]

    @torch.no_grad()
    def update():
        optimizer.step()
        for average, weight in zip(averages, model.parameters(), strict=True):
            how(average, weight, decay)

    return model, optimizer, steps_of(model, update, 3)


def compare_averages(folder, *ways, is_one_call=False):
    if is_one_call:
        return compare_calls(folder, *(call for _, _, call in ways))
    for side, (model, optimizer, call) in zip("ab", ways, strict=True):
        with steptape.torch.record(folder / side, model, optimizer, rerunnable=True):
            call()
    return compare_traces(folder / "a", folder / "b")


@pytest.mark.parametrize(
    ("how", "is_one_call"), [(by_difference, False), (by_difference, True), (by_scaling, True), (by_copy, True)]
)
def test_averages_of_the_weights_that_no_call_reads(tmp_path, how, is_one_call):
    def against_lerp(name, *way):
        return compare_averages(tmp_path / name, averaging(by_lerp), averaging(*way), is_one_call=is_one_call)

    report = against_lerp("1", how)
    assert_same(report)
    assert any("averages" in result.name for result in report.results)
    report = against_lerp("2", how, 0.8)
    assert (report.verdict, "averages" in report.message) == ("different", True)
    if is_one_call:  # An op between steps has no line.
        assert_blames(report, "decay")
    assert against_lerp("3", lambda *_: None).reason == "other_weights"


@pytest.mark.parametrize("how", [by_scaling, by_copy])
@pytest.mark.parametrize("decay", [0.9, 0.8])
def test_an_average_that_the_trace_has_only_in_part_is_undecided(tmp_path, how, decay):
    report = compare_averages(tmp_path, averaging(by_lerp, width=200), averaging(how, decay, width=200))
    assert (report.verdict, report.reason) == ("undecided", "other_weights")
    assert "no step records" in report.message


def test_momentum_and_counters_outside_an_optimizer_are_no_averages(tmp_path):
    first, second = network(), network()
    velocities, totals = [torch.zeros_like(each) for each in second.parameters()], torch.ones(3)

    @torch.no_grad()
    def by_hand():
        totals.add_(second(X).sum(0).detach())
        for weight, velocity in zip(second.parameters(), velocities, strict=True):
            weight -= 0.1 * velocity.mul_(0.9).add_(weight.grad + 0.01 * weight)

    optimizer = torch.optim.SGD(first.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    assert_same(compare_calls(tmp_path, steps_of(first, optimizer.step, 2), steps_of(second, by_hand, 2)))


def test_a_merged_adapter_with_the_wrong_scale(tmp_path):
    base = network()
    down, up = nn.Linear(16, 2, bias=False), nn.Linear(2, 3, bias=False)
    adapted, merged = nn.ModuleList([base, down, up]), copy.deepcopy(base)
    adapted.forward = lambda x: base[3](hidden := base[:3](x)) + 2 * up(down(hidden))
    merged[3].weight.data += 2 * up.weight.data @ down.weight.data
    assert compare_calls(tmp_path / "1", adapted, merged, X).verdict == "equivalent"
    merged[3].weight.data -= 0.01 * up.weight.data @ down.weight.data
    report = compare_calls(tmp_path / "2", adapted, merged, X)
    assert (report.verdict, report.suspects.b[0].scope[-2:]) == ("different", ".3")
