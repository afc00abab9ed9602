"""Parameters that get no gradient, an old one or no update, each beside the healthy runs that look like it."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.commands import steptape_command, steptape_json
from support.loops import classifier, hits_of, learn, loss_on, plain, run, the_first
from support.models import line_of


def detached(m, x):
    return m.head(m.body(x).tanh().detach())  # cut


def without_autograd(m, x):
    with torch.no_grad():
        hidden = m.body(x)  # cut
    return m.head(hidden)


def reentrant(m, x):
    return m.head(checkpoint(m.body, x, use_reentrant=True))  # cut


def through_integers(m, x):
    return m.head((m.body(x) > 0).float())  # cut


def through_numpy(m, x):
    return m.head(torch.tensor(m.body(x).detach().numpy()))  # cut


def beside_a_residual(m, x):
    return m.head(m.skip(x) + m.body(x).detach())  # cut


CUTS = [detached, without_autograd, reentrant, through_integers, through_numpy, beside_a_residual]


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("forward", CUTS)
def test_no_gradient_names_the_line_that_cuts_the_graph(path, forward):
    hit = the_first(hits_of(path, classifier(forward, skip=nn.Linear(8, 16))), "no_gradient")
    assert (hit.step, hit.tensor, line_of(hit).endswith("# cut")) == (0, "body.weight", True), hit
    assert "1 other parameter" in hit.message


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("forward", CUTS[:-1])
def test_no_gradient_at_level_modules(path, forward):
    assert the_first(hits_of(path, classifier(forward), level="modules"), "no_gradient").tensor == "body.weight"


def test_a_loss_that_was_made_anew_gives_no_parameter_a_gradient(path, level):
    def step(optimizer, x, number):
        torch.tensor(loss_on(model, x).item(), requires_grad=True).backward()
        optimizer.step()

    model = classifier()
    assert "3 other parameters" in the_first(hits_of(path, model, step), "no_gradient").message


def with_a_pooler(m, x):
    hidden = m.body(x).tanh()
    m.pooled = m.pooler(hidden).detach()
    return m.head(hidden)


def with_a_moving_average(m, x):
    with torch.no_grad():
        m.pooler.weight.lerp_(torch.ones(16, 16), 0.01)
        m.pooler.bias.add_(0.01)
    return m.head(m.body(x).tanh() + m.pooler(torch.ones(16)).detach())


@pytest.mark.parametrize("forward", [plain, with_a_pooler, with_a_moving_average])
def test_a_part_that_is_unused_or_moves_by_itself_needs_no_gradient(path, level, forward):
    assert hits_of(path, classifier(forward, pooler=nn.Linear(16, 16))) == []


@pytest.mark.parametrize("how", ["requires_grad", "optimizer", "for a while"])
def test_a_part_that_is_frozen_needs_no_gradient(path, level, how):
    def step(optimizer, x, number):
        model.function = plain if how == "for a while" and number > 8 else without_autograd
        learn(model, optimizer, x)

    model = classifier()
    model.body.requires_grad_(how != "requires_grad")
    optimizer = torch.optim.Adam((model.head if how == "optimizer" else model).parameters())
    assert hits_of(path, model, step, optimizer=optimizer) == []


@pytest.mark.parametrize(
    ("clear", "first_step", "tensor", "words"),
    [
        (lambda model, number: None, 1, "body.weight.grad", "all parameters"),
        (lambda model, number: model.body.zero_grad(), 1, "head.weight.grad", "2 of 4 parameters"),
        (lambda model, number: model.zero_grad() if number % 4 == 0 else None, 1, "body.weight.grad", "in 9 of"),
        (lambda model, number: model.zero_grad(False) if number < 7 else None, 7, "body.weight.grad", "in 5 of"),
    ],
)
@pytest.mark.parametrize("clips", [False, True])
def test_stale_gradients(path, level, clear, first_step, tensor, words, clips):
    def step(optimizer, x, number):
        clear(model, number)
        loss_on(model, x).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    hit = the_first(hits_of(path, model := classifier(), step), "stale_gradients")
    assert (hit.step, hit.tensor, line_of(hit)) == (first_step, tensor, "optimizer.step()")
    assert words in hit.message


def zero_through_data(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.zero_()


@pytest.mark.parametrize("clear", [nn.Module.zero_grad, lambda model: model.zero_grad(False), zero_through_data])
@pytest.mark.parametrize("when", ["first", "before backward", "last"])
def test_accumulation_is_not_stale_however_it_is_cleared(path, level, clear, when):
    def step(optimizer, x, number):
        for i, part in enumerate(x.chunk(4)):
            clear(model) if (when, i) == ("first", 0) else None
            loss = loss_on(model, part) + model.head.weight.square().mean()
            clear(model) if (when, i) == ("before backward", 0) else None
            loss.backward()
        optimizer.step()
        clear(model) if when == "last" else None

    model = classifier()
    assert hits_of(path, model, step) == []


@pytest.mark.parametrize("clears_critic", [True, False])
@pytest.mark.parametrize("critic_first", [True, False])
def test_a_gans_critic_gets_gradients_from_both_passes(path, level, clears_critic, critic_first):
    def train_critic(x):
        of_critic.zero_grad() if clears_critic else None
        (critic(x).square().mean() + (critic(maker(x).detach()) - 1).square().mean()).backward()
        of_critic.step()

    def train_maker(x):
        of_maker.zero_grad()
        critic(maker(x)).square().mean().backward()
        of_maker.step()

    def step(optimizers, x, number):
        for train in (train_critic, train_maker)[::order]:
            train(x)

    critic, maker, order = classifier(), nn.Linear(8, 8), 1 if critic_first else -1
    of_critic, of_maker = torch.optim.Adam(critic.parameters()), torch.optim.Adam(maker.parameters())
    hits = hits_of(path, {"critic": critic, "maker": maker}, step, optimizer=[of_critic, of_maker][::order])
    assert [(hit.condition, hit.scope) for hit in hits] == [("stale_gradients", "critic.body")] * (not clears_critic)


def stuck(path, model, step=None, **options):
    hit = the_first(hits_of(path, model, step, **options), "stuck_parameter")
    return hit.tensor, hit.cause


def test_a_head_that_was_replaced_is_in_no_optimizer(path, level):
    optimizer = torch.optim.Adam((model := classifier()).parameters())
    model.head = nn.Linear(16, 4)
    assert stuck(path, model, optimizer=optimizer) == ("head.weight", "no_optimizer")
    assert steptape_json("check", path, status=1)["hits"][0]["cause"] == "no_optimizer"
    assert "It is in no optimizer." in steptape_command("check", path, status=1).stdout


@pytest.mark.parametrize(("rates", "tensor"), [((0, 0.1), "body.weight"), ((0.1, 0), "head.weight")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_group_with_a_rate_of_zero(path, level, rates, tensor, dtype):
    model = classifier(lambda m, x: plain(m, x.to(dtype))).to(dtype)
    groups = [{"params": part.parameters(), "lr": rate} for part, rate in zip(model.children(), rates, strict=True)]
    assert stuck(path, model, optimizer=torch.optim.AdamW(groups)) == (tensor, "zero_rate")


@pytest.mark.parametrize(
    ("dtype", "kind", "rate"),
    [
        (torch.bfloat16, torch.optim.Adam, 1e-3),
        (torch.float16, torch.optim.SGD, 1e-3),
        (torch.float32, torch.optim.Adam, 1e-8),
    ],
)
def test_updates_that_are_rounded_away(path, level, dtype, kind, rate):
    model = classifier(lambda m, x: m.head(m.norm(m.body(x.to(dtype)))), norm=nn.RMSNorm(16)).to(dtype)
    model.body.requires_grad_(False)
    model.head.requires_grad_(False)
    assert stuck(path, model, optimizer=kind(model.parameters(), lr=rate)) == ("norm.weight", "rounded_away")


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_that_are_cleared_before_the_update(path, level, set_to_none):
    def step(optimizer, x, number):
        loss_on(model, x).backward()
        optimizer.zero_grad(set_to_none)
        optimizer.step()

    model = classifier()
    assert stuck(path, model, step, optimizer=torch.optim.AdamW(model.parameters())) == ("body.weight", "not_written")


def test_an_update_that_a_later_write_takes_back(path, level):
    def step(optimizer, x, number):
        learn(model, optimizer, x)
        model.head.load_state_dict(saved)

    model = classifier()
    saved = {name: value.clone() for name, value in model.head.state_dict().items()}
    assert stuck(path, model, step) == ("head.weight", "not_written")


def scheduled(path, factor, steps):
    def step(optimizer, x, number):
        optimizer.param_groups[0]["lr"] = 0.01 * factor(number)
        learn(model, optimizer, x)

    return run(path, model := classifier(), step, steps=steps).check().hits


@pytest.mark.parametrize("factor", [lambda n: max(0, 1 - n / 10), lambda n: 0.1 ** (3 * max(0, n - 9))])
def test_a_schedule_that_ends_long_before_the_run(path, factor):
    hit = the_first(scheduled(path, factor, 50), "stuck_parameter")
    assert (10 <= hit.step <= 13, hit.cause) == (True, "zero_rate")


@pytest.mark.parametrize("factor", [lambda n: n / 1e9, lambda n: float(n > 30), lambda n: max(0, 1 - n / 37)])
def test_a_warm_up_from_zero_and_a_decay_to_zero_are_healthy(path, factor):
    assert scheduled(path, factor, 40) == []


def checkpointed(path, inner, **options):
    def forward(m, x):
        return m.head(checkpoint(inner, m, m.body(x), **{"use_reentrant": False, **options}))

    parts = {"drop": nn.Dropout(0.3), "norm": nn.BatchNorm1d(16), "more": nn.Linear(16, 16)}
    (model := classifier(forward, **parts)).calls = 0
    return hits_of(path, model, steps=4)


def drops(m, hidden):
    return m.more(m.drop(m.norm(hidden))).tanh()


def counts_its_calls(m, hidden):
    m.calls += 1
    return m.more(hidden * (1 + m.calls % 2)).tanh()


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputed_dropout_draws_another_mask(path, level, reentrant):
    hit = the_first(checkpointed(path, drops, use_reentrant=reentrant, preserve_rng_state=False), "recompute_mismatch")
    assert (hit.step, hit.scope, hit.phase) == (0, "drop", "recompute")
    assert "preserve_rng_state" in hit.message


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputation_that_reads_changed_state(path, level, reentrant):
    hit = the_first(checkpointed(path, counts_its_calls, use_reentrant=reentrant), "recompute_mismatch")
    assert line_of(hit).startswith("return m.more(hidden *")


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("autocast", [True, False])
def test_a_faithful_recomputation_is_healthy(path, level, reentrant, autocast):
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast, cache_enabled=False):
        assert checkpointed(path, drops, use_reentrant=reentrant) == []
