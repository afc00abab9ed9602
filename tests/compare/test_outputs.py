"""Which outputs count as the same, when two runs return them in other shapes, numbers and orders."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import steptape
from support.comparing import assert_blames, assert_same, compare_calls

with torch.random.fork_rng([]):
    torch.manual_seed(5)
    X, KERNEL, LAYER, TABLE = torch.randn(3, 7, 8), torch.randn(4, 7, 3), nn.Linear(8, 8), nn.Embedding(2, 8)


def outcome(report):
    return report.reason or report.verdict


@pytest.mark.parametrize(
    "g",
    [
        lambda x: LAYER(x).flatten(0, 1),
        lambda x: LAYER(x.transpose(0, 1)),
        lambda x: [LAYER(sample) for sample in x],
        lambda x: [LAYER(position) for position in x.split(1, 1)],
        lambda x: LAYER(x[:, -1:]),
        lambda x: (LAYER(x), x.tanh()),
        lambda x: (LAYER(x), x.sum(), x > 0),
    ],
)
def test_the_same_rows_in_other_portions(tmp_path, g):
    assert_same(compare_calls(tmp_path, LAYER, g, X))


@pytest.mark.parametrize(
    "g",
    [
        lambda x: LAYER(x)[:, :-1],
        lambda x: LAYER(x)[:, 1:],
        lambda x: LAYER(x)[:, 1:-1],
        lambda x: LAYER(x.flatten(0, 1)[1:]),
        lambda x: LAYER(x)[:, ::2],
        lambda x: LAYER(x)[:2],
        lambda x: LAYER(x)[..., :7],
        lambda x: LAYER(x).repeat_interleave(2, 1),
        lambda x: LAYER(x[:, -1:]).expand(3, 4, 8),
        lambda x: [LAYER(sample) for sample in x.flip(0)],
    ],
)
def test_rows_that_are_dropped_repeated_or_reordered(tmp_path, g):
    assert outcome(compare_calls(tmp_path, LAYER, g, X)) == "other_outputs"


def test_a_convolution_without_its_padding(tmp_path):
    report = compare_calls(
        tmp_path, lambda: functional.conv1d(X, KERNEL, padding=1), lambda: functional.conv1d(X, KERNEL)
    )
    assert outcome(report) == "other_outputs"
    assert "[3, 4, 8]" in report.message
    assert "[3, 4, 6]" in report.message


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda y: y.mean(2), lambda y: y.mean(1)),
        (torch.mean, lambda y: y.mean(2)),
        (lambda y: y[y > 0], lambda y: y[y > 99]),
        (torch.mean, lambda y: (y.sum(), y.max())),
    ],
)
def test_a_right_output_does_not_cover_for_a_wrong_one(tmp_path, ours, theirs):
    report = compare_calls(tmp_path, lambda x: (y := LAYER(x), ours(y)), lambda x: (y := LAYER(x), theirs(y)), X)
    assert report.verdict != "equivalent"


def test_a_padded_vocabulary(tmp_path):
    padded = nn.Linear(8, 12)
    padded.load_state_dict({name: torch.cat([value, value[:4] * 0]) for name, value in LAYER.state_dict().items()})
    assert_same(compare_calls(tmp_path, LAYER, padded, X))


@pytest.mark.parametrize("filler", [-1e4, -1e9, -1e20, 1e12])
def test_a_filler_hides_no_difference(tmp_path, filler):
    def masked(eps, filler):
        return lambda x: functional.layer_norm(x, [8], eps=eps).masked_fill(x > 1, filler)

    assert_blames(compare_calls(tmp_path / "1", masked(1e-5, filler), masked(1e-6, filler), X), "layer_norm")
    assert_same(compare_calls(tmp_path / "2", masked(1e-5, filler), masked(1e-5, filler * math.inf), X))


def test_a_large_output_hides_no_difference_in_a_small_one(tmp_path):
    report = compare_calls(
        tmp_path, lambda x: (x.exp() * 1e7, x.sin()), lambda x: (x.exp() * 1e7, x.sin() * (1 + 1e-9)), X
    )
    assert_blames(report, "1e-9")


def test_large_integers_must_be_equal(tmp_path):
    assert (
        outcome(compare_calls(tmp_path, lambda: torch.arange(4) + 10**13, lambda: torch.arange(1, 5) + 10**13))
        == "different"
    )


def test_segments_are_no_padding(tmp_path):
    segments = (torch.arange(7) > 2).long().repeat(3, 1)
    calls = (lambda x, ids: x + TABLE(ids)), (lambda x, ids: x + TABLE(ids) * ids[..., None])
    assert outcome(compare_calls(tmp_path, *calls, X, segments)) == "different"


def test_dicts_go_by_their_keys(tmp_path):
    def f(x):
        return {"mean": x.sin(), "spread": x.exp()}

    assert_same(compare_calls(tmp_path / "1", f, lambda x: {"spread": x.exp(), "mean": x.sin()}, X))
    assert outcome(compare_calls(tmp_path / "2", f, lambda x: {"spread": x.sin(), "mean": x.exp()}, X)) == "different"


def test_complex_outputs(tmp_path):
    def polar(x):
        return torch.polar(x.abs(), x)

    assert_same(
        compare_calls(tmp_path / "1", polar, lambda x: torch.stack([x.cos(), x.sin()], 3) * x.abs()[..., None], X)
    )
    assert outcome(compare_calls(tmp_path / "2", polar, lambda x: polar(x).conj(), X)) == "different"


def test_what_is_no_tensor(tmp_path):
    def writing(function):
        def call(x):
            function(x)

        return call

    assert outcome(compare_calls(tmp_path / "1", lambda: (X.sin(), 3), lambda: (X.sin(), 4))) == "different"
    assert outcome(compare_calls(tmp_path / "2", writing(torch.sin_), writing(torch.cos_), X)) == "different"
    with pytest.raises(steptape.InvalidArgument, match="Return the tensor"):
        compare_calls(tmp_path / "3", lambda: (X, X.sum().item()), lambda: (X, X.mean().item()))


def test_functions_that_give_nothing_decide_nothing(tmp_path):
    def forgetting(function):
        return lambda x: [function(x), None][1]

    assert outcome(compare_calls(tmp_path, forgetting(torch.sin), forgetting(torch.cos), X)) == "no_results"


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("place", [2, 3])
def test_an_argument_that_both_write_to_beside_their_result(tmp_path, place, is_nested):
    def filling(place):
        def call(x, cache):
            (cache["keys"][0] if is_nested else cache)[:, place] = x[:, 0].sin()
            return LAYER(x)

        return call

    cache = torch.zeros(3, 5, 8)
    report = compare_calls(tmp_path, filling(2), filling(place), X, {"keys": [cache]} if is_nested else cache)
    assert outcome(report) == ("equivalent" if place == 2 else "different")
    assert not cache.any()


@pytest.mark.parametrize("g", [lambda x: x.tanh_(), lambda x: x.tanh_().clone(), lambda x: x.neg_().tanh().neg()])
def test_an_argument_that_one_uses_as_scratch_space(tmp_path, g):
    assert_same(compare_calls(tmp_path, torch.tanh, g, X))


def test_a_wrong_choice_among_right_numbers_names_the_view(tmp_path):
    report = compare_calls(
        tmp_path,
        lambda: LAYER(X)[:, -1],
        lambda: LAYER(X)[:, -2],
    )
    assert_blames(report, "[:, -2]", fed=True)


def test_an_output_that_is_filled_row_by_row(tmp_path):
    x = X.flatten(0, 1).repeat(60, 1) * torch.linspace(1, 2, 1260)[:, None]

    def filled(x):
        result = torch.empty_like(x)
        for number, row in enumerate(x):
            result[number] = row.tanh()
        return result

    assert_same(compare_calls(tmp_path, torch.tanh, filled, x))
