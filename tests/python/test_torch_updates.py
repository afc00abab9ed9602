"""Updates of every kind: what ends a step, which gradient and weight it shows, and the numbers that go with it."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import steptape
import steptape.torch
from support import scripts
from support.models import record, small_model, train_step

pytestmark = pytest.mark.usefixtures("level")


def gradients_of(model):
    return [parameter.grad for parameter in model.parameters()]


@torch.no_grad()
def in_place(model):
    for parameter in model.parameters():
        parameter -= 0.1 * parameter.grad


def through_data(model):
    for parameter in model.parameters():
        parameter.data.add_(parameter.grad, alpha=-0.1)


def by_assignment(model):
    for parameter in model.parameters():
        parameter.data = parameter.data - 0.1 * parameter.grad


@torch.no_grad()
def all_at_once(model):
    torch._foreach_add_(list(model.parameters()), gradients_of(model), alpha=-0.1)


def outside_pytorch(model):
    for parameter in model.parameters():
        parameter.detach().numpy()[...] -= 0.1 * parameter.grad.numpy()


@pytest.mark.parametrize("update", [in_place, through_data, by_assignment, all_at_once, outside_pytorch])
@pytest.mark.parametrize("batches", [1, 3])
def test_an_update_by_hand_ends_the_step(path, update, batches):
    model, _ = small_model()
    expected = []
    with record(path, model):
        for _ in range(4):
            for _ in range(batches):
                model(torch.randn(5, 3)).square().mean().backward()
            update(model)
            norm = nn.utils.get_total_norm(gradients_of(model)).item()
            expected.append((model[0].weight.detach().clone(), model[0].weight.grad, norm))
            model.zero_grad()
    trace = steptape.open(path)
    assert trace.steps == [0, 1, 2, 3]
    for step, (weight, gradient, norm) in enumerate(expected):
        np.testing.assert_array_equal(trace.tensor("0.weight", step).values(), weight)
        np.testing.assert_array_equal(trace.tensor("0.weight.grad", step).values(), gradient)
        assert trace.tensor("grad_norm", step).values() == pytest.approx(norm, rel=1e-5)
    assert trace.check().hits == []


def test_a_copy_into_a_target_network_is_no_update(path):
    model, _ = small_model()
    target = copy.deepcopy(model).requires_grad_(False)
    with record(path, {"online": model, "target": target}):
        for _ in range(3):
            loss = model(torch.randn(5, 3)).sum()
            target.load_state_dict(model.state_dict())
            (loss + target(torch.randn(5, 3)).sum()).backward()
            in_place(model)
            model.zero_grad()
    assert steptape.open(path).steps == [0, 1, 2]


def copy_into(parameter, values):
    parameter.data.copy_(values)


def assign_to(parameter, values):
    parameter.data = values.clone()


@pytest.mark.parametrize("write", [copy_into, assign_to])
@pytest.mark.parametrize("restores", [True, False])
def test_weights_that_are_swapped_in_are_an_entry_of_their_own(path, write, restores):
    model, optimizer = small_model()
    weight, updated = model[0].weight, []
    with record(path, model, optimizer):
        for _ in range(3):
            train_step(model.train(), optimizer)
            updated.append(weight.detach().clone())
            write(weight, torch.full_like(weight, 0.25))
            with torch.no_grad():
                model.eval()(torch.ones(1, 3))
            if restores:
                write(weight, updated[-1])
    trace = steptape.open(path)
    for step in trace.steps:
        np.testing.assert_array_equal(trace.tensor("0.weight", step).values(), updated[step])
        writes = trace.tensors(step, "*.written")
        assert [(tensor.meaning.role, tensor.meaning.owner) for tensor in writes] == [("later_write", "0.weight")] * (
            1 + restores
        )
        assert ((writes[0].values() == 0.25).all(), writes[0].place.source_text[:14]) == (True, "parameter.data")
        assert not restores or (writes[1].values() == updated[step].numpy()).all()
    assert trace.check().hits == []


def test_a_nan_from_a_later_write_is_named_with_its_line(path):
    model, optimizer = small_model()
    with record(path, model, optimizer):
        for step in range(4):
            train_step(model, optimizer)
            model[2].weight.data.mul_(torch.nan if step == 2 else 0.99)  # guilty
    trace = steptape.open(path)
    for place in (trace.check().hits[0], trace.why().origin):
        assert (place.step, place.op_type, place.source_text.endswith("# guilty")) == (2, "aten::mul_", True)
    assert trace.tensor("2.weight", 2).summary.nan == 0


def test_endless_later_writes_are_bounded_and_the_last_is_kept(path):
    model, optimizer = small_model()
    with record(path, model, optimizer):
        train_step(model, optimizer)
        for value in range(500):
            model[0].bias.data.fill_(value)
    writes = steptape.open(path).tensors(0, "0.bias.written")
    assert [tensor.summary.max for tensor in writes] == [*range(8), 499]


def test_a_run_resumes_from_weights_that_were_written_after_the_update(path):
    model, optimizer = small_model()
    for _ in range(2):
        with record(path, model, optimizer):
            for _ in range(3):
                train_step(model, optimizer)
                model[0].weight.data.clamp_(-0.1, 0.1)
    assert steptape.open(path).steps == list(range(6))


class Masters:
    """As in Megatron: bfloat16 weights, gradients summed in `main_grad`, and float32 copies for the optimizer."""

    def __init__(self, model, flat):
        self.parameters = list(model.bfloat16().parameters())
        copies = [parameter.detach().float() for parameter in self.parameters]
        self.masters = [nn.Parameter(tensor) for tensor in ([parameters_to_vector(copies)] if flat else copies)]
        self.optimizer = torch.optim.Adam(self.masters, lr=0.01)
        for parameter in self.parameters:
            parameter.main_grad = torch.zeros(parameter.shape)
            parameter.register_post_accumulate_grad_hook(self.collect)

    @staticmethod
    def collect(parameter):
        parameter.main_grad += parameter.grad
        parameter.grad = None

    def pieces(self, tensors):
        return parameters_to_vector(tensors).split([parameter.numel() for parameter in self.parameters])

    @torch.no_grad()
    def step(self):
        totals = parameters_to_vector(parameter.main_grad for parameter in self.parameters) / 3
        for master, total in zip(self.masters, totals.split([m.numel() for m in self.masters]), strict=True):
            master.grad = total.view_as(master)
        self.optimizer.step()
        for parameter, piece in zip(self.parameters, self.pieces(self.masters), strict=True):
            parameter.copy_(piece.view_as(parameter))
            parameter.main_grad.zero_()


@pytest.mark.parametrize("flat", [False, True])
def test_master_weights_have_their_parameters_names(path, level, flat):
    model, _ = small_model()
    masters = Masters(model, flat)
    with record(path, model, masters.optimizer):
        for _ in range(3):
            for _ in range(3):
                model(torch.randn(5, 3).bfloat16()).square().mean().backward()
            masters.step()
    trace = steptape.open(path)
    assert trace.steps == [0, 1, 2]
    assert not [name for name in trace.names if ".group" in name]
    expected = {
        ".master": masters.masters,
        ".grad": [master.grad for master in masters.masters],
        "": model.parameters(),
    }
    if level == "ops":
        expected[".opt.exp_avg"] = [masters.optimizer.state[master]["exp_avg"] for master in masters.masters]
    for suffix, tensors in expected.items():
        for (name, parameter), piece in zip(model.named_parameters(), masters.pieces(tensors), strict=True):
            found = trace.tensor(name + suffix, 2).values().astype("float32")
            np.testing.assert_array_equal(found, piece.detach().float().view_as(parameter), name + suffix)
    assert not trace.tensors(1, "*.written")
    assert trace.check().hits == []


@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize("factor", [1, 1e6])
def test_clipping_the_master_gradients_hides_no_explosion(path, batches, factor):
    model, _ = small_model()
    masters = [parameter.detach().clone().requires_grad_() for parameter in model.parameters()]
    optimizer, norms = torch.optim.SGD(masters, lr=0.001), []
    with record(path, model, optimizer, keep=None):
        for step in range(20):
            for _ in range(batches):
                (model(torch.randn(5, 3)).square().mean() * (factor if step == 15 else 1)).backward()
            for parameter, master in zip(model.parameters(), masters, strict=True):
                master.grad, parameter.grad = parameter.grad.clone(), None
            norms.append(nn.utils.clip_grad_norm_(masters, 0.01).item())
            optimizer.step()
            for parameter, master in zip(model.parameters(), masters, strict=True):
                parameter.data.copy_(master)
    trace = steptape.open(path)
    report = trace.check()
    assert [hit.step for hit in report.hits] == [15] * (factor > 1)
    assert factor == 1 or "gradients" in report.hits[0].message
    assert batches > 1 or [trace.tensor("grad_norm", step).values() for step in range(20)] == pytest.approx(norms, 1e-5)


@pytest.mark.parametrize("junk", [[1, 1e10, 1e20, 1e30, 1e35], [0, np.nan, 0, np.inf, 0]])
def test_padding_from_empty_raises_no_alarm(path, junk):
    """As in ZeRO 3, which pads its gradients for a reduce-scatter."""
    model, optimizer = small_model()
    with record(path, model, optimizer, keep=None):
        for value in junk:
            optimizer.zero_grad()
            model(torch.randn(5, 3)).square().mean().backward()
            with torch.no_grad():
                padding = torch.empty(3)
                padding.numpy()[:] = value
                model[0].bias.grad.add_(torch.cat([model[0].bias.grad, padding]).div_(2)[:4])
            optimizer.step()
    assert steptape.open(path).check().hits == []


def test_parameters_that_are_views_of_a_flat_buffer(path):
    model, _ = small_model()
    flat = nn.Parameter(parameters_to_vector(model.parameters()).detach())
    nn.utils.vector_to_parameters(flat, model.parameters())
    optimizer = torch.optim.SGD([flat], lr=0.1)
    with record(path, model, optimizer):
        for _ in range(2):
            model.zero_grad()
            model(torch.randn(5, 3)).sum().backward()
            flat.grad = parameters_to_vector(gradients_of(model)) / 2
            optimizer.step()
    trace = steptape.open(path)
    assert [tensor.name for tensor in trace.tensors(1, "parameters")] == [name for name, _ in model.named_parameters()]
    np.testing.assert_array_equal(trace.tensor("2.weight.grad", 1).values(), model[2].weight.grad / 2)
    assert trace.tensor("2.weight", 1).meaning.optimizer == 0


def test_a_clipped_gradient_is_the_last_call_and_the_norm_is_the_one_before(path):
    model, optimizer = small_model()
    with record(path, model, optimizer):
        model(torch.randn(5, 3)).sum().backward()
        total = model[0].weight.grad.clone()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    trace = steptape.open(path)
    first, last = trace.tensors(0, "0.weight.grad")
    assert (first.meaning.role, last.meaning.role) == ("gradient", "applied_gradient")
    np.testing.assert_array_equal(last.values(), model[0].weight.grad)
    np.testing.assert_array_equal(trace.tensor("0.weight.grad", 0).values(), total)
    assert trace.tensor("grad_norm", 0).values() == pytest.approx(norm.item(), rel=1e-5)


def test_each_group_with_a_rate_of_its_own_has_a_series(path):
    model, _ = small_model()
    groups = [{"params": model[0].parameters()}, {"params": [model[2].weight]}, {"params": [model[2].bias], "lr": 2}]
    optimizer = torch.optim.SGD(groups, lr=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with record(path, model, optimizer):
        for _ in range(2):
            train_step(model, optimizer)
            scheduler.step()
    rates = [(event.step, event.name, event.value) for event in steptape.open(path).events() if "lr" in event.name]
    assert rates == [(0, "lr", 0.5), (0, "lr.group2", 2), (1, "lr", 0.25), (1, "lr.group2", 1)]


@pytest.mark.slow
def test_a_scripts_loss_is_the_sum_over_its_batches(tmp_path):
    body = """
def main():
    exec("batches = 3")  # Looking for the models' names must not disturb it.
    student, optimizer = make()
    teacher = make(1)[0].requires_grad_(False).eval()
    for step in range(2):
        total = 0
        for x in torch.randn(3, 4, 6):
            loss = (student(x) - teacher(x)).square().mean() / (eval("batches") if sys.version_info < (3, 13) else 3)
            loss.backward()
            total += loss.item()
        optimizer.step()
        print(total)
main()
"""
    printed = scripts.record(tmp_path, scripts.write(tmp_path, body)).stdout.split()
    trace = steptape.open(tmp_path / "run")
    assert [trace.tensor("loss", step).values() for step in trace.steps] == pytest.approx([*map(float, printed)])
    assert [event.name for event in trace.events() if event.step == 1].count("batch_loss") == 3
    assert {"1.weight", "teacher.1.weight"} <= set(trace.names)


WRAPPERS = """
class Lookahead(torch.optim.Optimizer):
    def __init__(self, base):
        super().__init__(base.param_groups, base.defaults)
        self.base = base
    def step(self):
        self.base.step()
        for p in self.param_groups[0]["params"]:
            p.data.mul_(0.9)
class Sam(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.base = torch.optim.Adam(self.param_groups)
    def climb(self, sign):
        for p in self.param_groups[0]["params"]:
            p.data.add_(0.1 * sign)
model, optimizer = make()
optimizer = Lookahead(optimizer) if sys.argv[1] == "lookahead" else Sam(model.parameters())
for _ in range(3):
    model(torch.randn(4, 6)).sum().backward()
    if sys.argv[1] == "lookahead":
        optimizer.step()
    else:
        optimizer.climb(1)
        model(torch.randn(4, 6)).sum().backward()
        optimizer.climb(-1)
        optimizer.base.step()
    print(model[1].weight.max().item())
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lookahead", "sam"])
def test_an_optimizer_and_the_one_inside_it_count_as_one(tmp_path, level, kind):
    printed = scripts.record(tmp_path, scripts.write(tmp_path, WRAPPERS), kind).stdout.split()
    trace = steptape.open(tmp_path / "run")
    assert [trace.tensor("1.weight", step).summary.max for step in trace.steps] == [*map(float, printed)] != []
    assert {event.name for event in trace.events()} - {"batch_loss"} == {"loss", "lr", "grad_norm"}
    assert level == "modules" or "1.weight.opt.exp_avg" in trace.names


def test_a_frozen_parameter_is_copied_only_once_it_moves(path):
    model = nn.Sequential(nn.Linear(3, 100), nn.Linear(100, 100).requires_grad_(False))
    optimizer = torch.optim.SGD(model[0].parameters(), lr=0.01)
    with record(path, model, optimizer, keep=None):
        for step in range(5):
            train_step(model, optimizer)
            model[1].weight.data[7, 7] += step >= 3
    changes = [steptape.open(path).tensor("1.weight", step).change for step in range(5)]
    assert [change.estimated for change in changes] == [False, False, False, True, False]
    assert [changes[step].abs_max for step in (0, 1, 2, 4)] == pytest.approx([0, 0, 0, 1])
