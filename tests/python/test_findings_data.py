"""Wrong modes, repeated batches, empty losses, idle experts and leaks, each beside healthy runs that look like it."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import steptape
from support.commands import steptape_command, steptape_json
from support.loops import RULE, batch_of, classifier, hits_of, learn, loss_on, plain, run, the_first, validate
from support.models import Calls, line_of


def through_middle(m, x):
    return m.head(m.middle(m.body(x)))


def validated(path, middle, restore, at=4):
    def step(optimizer, x, number):
        if number == at:
            validate(model, restore=False)
            restore(model)
        learn(model, optimizer, x)

    return hits_of(path, model := classifier(through_middle, middle=middle), step)


@pytest.mark.parametrize(
    ("middle", "words"), [(nn.Dropout, "dropout is off"), (lambda: nn.BatchNorm1d(16), "batch norm")]
)
def test_training_goes_on_in_eval_mode(path, level, middle, words):
    hit = the_first(validated(path, middle(), lambda model: None), "wrong_mode")
    assert (hit.step, hit.tensor, words in hit.message, "model.train()" in hit.message) == (4, "Calls", True, True)


def test_a_validation_before_the_first_step_leaves_eval_mode_on(path, level):
    assert the_first(validated(path, nn.Dropout(), lambda model: None, at=0), "wrong_mode").step == 0


def test_only_a_part_is_switched_back(path, level):
    def restore(model):
        model.train()
        model.middle.eval()

    middle = nn.Sequential(nn.Dropout(), nn.Linear(16, 16))
    assert the_first(validated(path, middle, restore), "wrong_mode").tensor == "middle"


@pytest.mark.parametrize(
    ("middle", "restore"),
    [
        (nn.Dropout, nn.Module.train),
        (nn.Tanh, lambda model: None),  # Nothing depends on the mode.
        (lambda: nn.BatchNorm1d(16), lambda model: model.train().middle.eval()),
        (lambda: nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)), lambda model: model.train().middle.eval()),
    ],
)
def test_eval_mode_that_does_no_harm(path, level, middle, restore):
    assert validated(path, middle(), restore) == []


def scored_by_loss(model, x):
    loss_on(model, x)


def scored_by_accuracy(model, x):
    (model(x).argmax(1) == (x @ RULE).argmax(1)).float().mean()


def sampled(model, x):
    torch.stack([model(x) for _ in range(3)]).var(0)


@pytest.mark.parametrize("middle", [nn.Dropout, lambda: nn.BatchNorm1d(16)])
@pytest.mark.parametrize(
    ("use", "every", "is_wrong"),
    [(scored_by_loss, 4, True), (scored_by_accuracy, 4, True), (sampled, 4, False), (scored_by_loss, 1, False)],
)
def test_a_validation_in_training_mode(path, middle, use, every, is_wrong):
    def step(optimizer, x, number):
        learn(model, optimizer, x)
        if (number + 1) % every == 0:
            with torch.no_grad():
                for part in batch_of(10_000).chunk(2):
                    use(model, part)

    hits = hits_of(path, model := classifier(through_middle, middle=middle()), step)
    assert [(hit.condition, "so middle" in hit.message) for hit in hits] == [("wrong_mode", True)] * is_wrong


RANDOM = {
    "dropout": (True, lambda m, h: functional.dropout(h, 0.2)),
    "attention": (True, lambda m, h: functional.scaled_dot_product_attention(*[h[None]] * 3, dropout_p=0.2)[0]),
    "mask by hand": (True, lambda m, h: h * (torch.rand_like(h) > 0.2) / 0.8),
    "drop path": (True, lambda m, h: h / 0.5 * (0.5 + torch.rand(len(h), 1)).floor()),
    "noise": (True, lambda m, h: h + 0.1 * torch.randn_like(h)),
    "dropout that asks": (False, lambda m, h: functional.dropout(h, 0.2, m.training)),
    "variational": (False, lambda m, h: h + torch.randn_like(h) * (0.5 * h).exp()),
    "policy": (False, lambda m, h: torch.distributions.Normal(h, h.exp()).rsample()),
    "tokens": (False, lambda m, h: h + h.softmax(-1).multinomial(1)),
    "gumbel": (False, lambda m, h: functional.gumbel_softmax(h)),
    "layer drop": (False, lambda m, h: h if torch.rand(()) < 0.1 and m.training else h.tanh()),
}


@pytest.mark.parametrize("case", RANDOM)
def test_random_ops_in_eval_mode(path, case):
    is_wrong, forward = RANDOM[case]
    hits = validated(path, Calls(forward), nn.Module.train)
    assert [(hit.condition, hit.scope, hit.graph) for hit in hits] == [
        ("wrong_mode", "middle", "evaluation")
    ] * is_wrong


def test_dropout_between_two_calls_of_a_validation_step(path):
    def step(optimizer, x, number):
        learn(model, optimizer, x)
        with torch.no_grad():
            model.eval().head(functional.dropout(model.body(x + 0.1 * torch.randn_like(x)), 0.2))
        model.train()

    hit = the_first(hits_of(path, model := classifier(), step), "wrong_mode")
    assert (hit.op_type, "other line" in hit.message) == ("aten::bernoulli_", False)


class Stream(IterableDataset):
    def __init__(self, *, is_split):
        self.is_split = is_split

    def __iter__(self):
        worker = get_worker_info()
        return map(batch_of, range(worker.id, 24, worker.num_workers) if self.is_split else range(12))


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("accumulated", [1, 2])
def test_workers_that_yield_the_same_data(path, level, is_split, accumulated):
    def step(optimizer, x, number):
        loss_on(model, x).backward()
        if (number + 1) % accumulated == 0:
            optimizer.step()
            optimizer.zero_grad()

    loader = DataLoader(Stream(is_split=is_split), batch_size=None, num_workers=2)
    hits = hits_of(path, model := classifier(), step, batches=loader)
    assert [(hit.condition, hit.tensor) for hit in hits] == [("repeated_batch", "input.0")] * (not is_split)


def reseeded(loader):
    for _ in range(3):
        torch.manual_seed(0)
        yield from loader


def first_batches(loader):
    for _ in range(10):
        yield next(iter(loader))


def epochs(loader, count=3, batches=None):
    for _ in range(count):
        yield from itertools.islice(loader, batches)


def loader_of(size=320, **options):
    return DataLoader(batch_of(0, size), batch_size=16, **options)


ORDERS = {
    "each twice": (1, lambda: (batch_of(n // 2) for n in range(16))),
    "ran out": (13, lambda: (batch_of(min(n, 12)) for n in range(30))),
    "reseeded": (20, lambda: reseeded(loader_of(shuffle=True))),
    "first batch": (1, lambda: first_batches(loader_of())),
    "begins again": (5, lambda: itertools.chain(epochs(loader_of(), 1, batches=5), epochs(loader_of(), 1))),
    "short epochs": (None, lambda: epochs(loader_of(), batches=5)),
    "one batch": (None, lambda: [batch_of(0)] * 30),
    "one batch in each epoch": (None, lambda: epochs(loader_of(), 30, batches=1)),
    "full batch": (None, lambda: epochs(loader_of(16), 30)),
    "epochs": (None, lambda: epochs(loader_of())),
    "two batches": (None, lambda: epochs(loader_of(32), 20)),
    "shuffled": (None, lambda: epochs(loader_of(shuffle=True))),
    "drawn from a pool": (None, lambda: (batch_of(int(n)) for n in torch.randint(6, [80]))),
    "used three times": (None, lambda: (x for x in epochs(loader_of(), 1) for _ in range(3))),
    "one task after another": (None, lambda: (batch_of(n // 20) for n in range(100))),
}


@pytest.mark.parametrize("case", ORDERS)
def test_batches_that_come_again(path, case):
    first_step, batches = ORDERS[case]
    model = classifier()
    hits = [hit for hit in hits_of(path, model, batches=batches()) if hit.condition != "loss_spike"]
    assert [(hit.condition, hit.step) for hit in hits] == [("repeated_batch", first_step)] * (first_step is not None)


def masked(path, is_masked, *, guarded=True, steps=30):
    def forward(m, x, labels):
        total = functional.cross_entropy(plain(m, x), labels, reduction="sum" if guarded else "mean")
        return total / (labels >= 0).sum().clamp(min=1) if guarded else total

    def step(optimizer, x, number):
        optimizer.zero_grad()
        loss = model(x, labels=(x @ RULE).argmax(1).masked_fill(torch.tensor(is_masked(number)), -100))
        loss.backward()
        optimizer.step()
        return loss

    return hits_of(path, model := classifier(forward), step, steps=steps)


@pytest.mark.parametrize(
    ("is_masked", "first_step"), [(lambda n: True, 0), (lambda n: n >= 20, 20), (lambda n: n % 4 > 0, 1)]
)
def test_every_label_is_masked(path, level, is_masked, first_step):
    (hit,) = masked(path, is_masked)
    assert (hit.condition, hit.step, hit.tensor) == ("zero_loss", first_step, "input.labels")
    assert "ignore_index" in hit.message


def test_a_masked_batch_now_and_then_is_healthy(path, level):
    assert masked(path, lambda number: number % 9 == 0) == []


def test_the_nan_of_a_mean_over_no_labels_says_so(path):
    assert (
        "Every label in input.labels is -100" in the_first(masked(path, lambda n: n == 3, guarded=False), "nan").message
    )


def test_a_loss_that_a_mask_of_zeros_wipes_out(path):
    def step(optimizer, x, number):
        optimizer.zero_grad()
        loss = (model(x).square().mean(1) * (x[:, 0] > (99 if number >= 12 else 0))).mean()
        loss.backward()
        optimizer.step()
        return loss

    model = classifier()
    hit = the_first(hits_of(path, model, step, steps=24, optimizer=torch.optim.SGD(model.parameters())), "zero_loss")
    assert (hit.step, hit.op_type) == (12, "aten::gt")


def routed(m, x):
    gate, choice = (m.router(x) + m.tilt).softmax(-1).max(-1)
    out = torch.zeros(len(x), 4)
    for number, expert in enumerate(m.experts):
        rows = (choice == number).nonzero()[:, 0]
        if m.style == "masked":
            out = out + expert(x) * (gate * (choice == number))[:, None]
        elif m.style == "called" or len(rows):
            out = out.index_add(0, rows, expert(x[rows]) * gate[rows, None])
    return out


@pytest.mark.parametrize("style", ["called", "skipped", "masked"])
@pytest.mark.parametrize("tilted", [range(5, 40), range(5, 12), range(0)])
def test_an_expert_without_tokens(path, level, style, tilted):
    def step(optimizer, x, number):
        model.tilt = torch.tensor([0, 0, -99.0 * (number in tilted)])
        learn(model, optimizer, x)

    torch.manual_seed(0)
    model = Calls(routed, router=nn.Linear(8, 3), experts=nn.ModuleList(nn.Linear(8, 4) for _ in range(3)))
    model.style = style
    hits = hits_of(path, model, step, steps=40, optimizer=torch.optim.Adam(model.parameters(), lr=1e-3))
    assert [(hit.condition, hit.step, hit.scope) for hit in hits] == [("starved_module", 5, "experts.2")] * (
        39 in tilted
    )
    assert all("The router router" in hit.message for hit in hits)


@pytest.mark.slow
@pytest.mark.parametrize("collapsed", [True, False])
def test_the_fused_experts_of_a_mixtral(path, level, collapsed):
    from transformers import MixtralConfig, MixtralForCausalLM

    def step(optimizer, x, number):
        optimizer.zero_grad()
        ids = torch.randint(64, [8, 16])
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = MixtralForCausalLM(MixtralConfig(vocab_size=64, num_hidden_layers=1, num_local_experts=4, **sizes))
    if collapsed:  # All tokens then share one direction.
        model.model.embed_tokens.weight.data += 1
    hits = hits_of(path, model, step, steps=24, optimizer=torch.optim.Adam(model.parameters(), 1e-4))
    assert [(hit.condition, "layers.0.mlp.gate" in hit.message) for hit in hits] == [
        ("starved_module", True)
    ] * collapsed


def test_heads_that_no_router_chooses_may_rest(path, level):
    heads = nn.ModuleList(nn.Linear(16, 4) for _ in range(4))
    assert hits_of(path, classifier(lambda m, x: m.heads[0](m.body(x)), heads=heads), steps=30) == []


@pytest.mark.parametrize(
    ("update", "leaks"),
    [
        (lambda old, hidden: 0.9 * old + 0.1 * hidden.mean(0), True),
        (lambda old, hidden: old.lerp_(hidden.mean(0), 0.1), True),
        (lambda old, hidden: 0.9 * old.detach() + 0.1 * hidden.mean(0), False),
    ],
)
def test_a_buffer_that_holds_a_graph(path, level, update, leaks):
    def forward(m, hidden):
        m.mean = update(m.mean, hidden)
        return hidden

    (middle := Calls(forward)).register_buffer("mean", torch.zeros(16))
    hits = hits_of(path, classifier(through_middle, middle=middle))
    assert [(hit.condition, hit.tensor) for hit in hits] == [("memory_growth", "middle.mean")] * leaks
    assert all(line_of(hit).startswith("(lambda old") for hit in hits if level == "ops")


def test_each_step_has_its_memory(path):
    def step(optimizer, x, number):
        kept.append(torch.ones(64 << 20, dtype=torch.uint8) if number == 7 else None)
        learn(model, optimizer, x)

    kept = []
    trace = run(path, model := classifier(), step)
    assert 60 << 20 < trace.step(7).host_bytes - trace.step(3).host_bytes < 80 << 20
    assert steptape_json("ls", path, "--step", 7)["host_bytes"] == trace.step(7).host_bytes
    assert (trace.step(7).device_bytes, trace.check().hits) == (0, [])
    assert "on the host" in steptape_command("ls", path).stdout


MIB = 1 << 20
USES = {
    "leak": (True, lambda n: 500 + 4 * n),
    "late leak": (True, lambda n: 500 + 8 * max(0, n - 140)),
    "leak in each epoch": (True, lambda n: 500 + 100 * (n // 25)),
    "freed in each epoch": (False, lambda n: 500 + 8 * (n % 25)),
    "cache that fills": (False, lambda n: 500 + 8 * min(n, 90)),
    "one jump": (False, lambda n: 500 + 900 * (n > 100)),
    "slight": (False, lambda n: 500 + n / 10),
}


@pytest.mark.parametrize("case", USES)
@pytest.mark.parametrize("where", ["Host", "Device"])
def test_memory_over_time(path, case, where):
    grows, use = USES[case]
    with steptape.Recorder(path) as rec:
        for number in range(200):
            with rec.step():
                rec._native.note_memory(*[int(use(number) * MIB), 500 * MIB][:: 1 if where == "Host" else -1])
    assert [hit.message.split()[0] for hit in steptape.open(path).check().hits] == [where] * grows
