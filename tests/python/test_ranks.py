"""Placements, and traces of many ranks, without a framework. NumPy on the unsharded tensor gives the right answers."""

import resource
import shutil

import duckdb
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steptape
from steptape import Part, Placement
from support.commands import steptape_command, steptape_json
from support.ranks import BAD_STEP, part_of, record_job, record_rank, weight


def record_parts(path, parts, **options):
    for rank, part in enumerate(parts):
        with steptape.Recorder(path, rank=rank, world_size=len(parts), **options) as rec, rec.step():
            rec.op("x", outputs=part)
    return steptape.open(path)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    shape=st.lists(st.sampled_from([0, 1, 2, 5, 7, 1030]), min_size=1, max_size=3).filter(lambda s: np.prod(s) < 1e5),
    mesh=st.lists(st.integers(1, 3), min_size=1, max_size=2),
    dtype=st.sampled_from([np.float32, np.float64, np.int8, ml_dtypes.bfloat16, np.complex64]),
    data=st.data(),
)
def test_summaries_alone_give_the_whole_summary(tmp_path_factory, shape, mesh, dtype, data):
    folder = tmp_path_factory.mktemp("cut")
    roles = [data.draw(st.sampled_from(["B", *(f"S({d})" for d in range(len(shape)))])) for _ in mesh]
    ranks = np.array(data.draw(st.permutations(range(np.prod(mesh))))).reshape(mesh)
    placement, whole = Placement(roles, ranks), (weight(0, shape) * 20 + 5).astype(dtype)
    joined = record_parts(folder / "parts", [part_of(whole, placement, r) for r in range(ranks.size)]).tensor("x", 0)
    plain = record_parts(folder / "plain", [whole]).tensor("x", 0)
    assert (joined.shape, joined.has_values) == (whole.shape, whole.size == 0)
    for field in ("fingerprint", "count", "zero", "negative"):
        assert getattr(joined.summary, field) == getattr(plain.summary, field)
    if whole.size > 1 and dtype is not np.complex64:
        exact, summary = whole.astype(np.float64), joined.summary
        assert (summary.min, summary.max) == (exact.min(), exact.max())
        assert summary.mean == pytest.approx(exact.mean(), abs=1e-6 * np.abs(exact).mean())
        assert summary.std == pytest.approx(exact.std(ddof=1), rel=1e-5)


@pytest.mark.parametrize(
    ("role", "reduce"),
    [
        ("P", np.sum),
        ("P(avg)", np.mean),
        ("P(min)", np.min),
        ("P(max)", np.max),
        ("P(product)", np.prod),
        ("P(band)", np.bitwise_and.reduce),
        ("P(bor)", np.bitwise_or.reduce),
        ("P(bxor)", np.bitwise_xor.reduce),
    ],
)
def test_partial_tensors_are_reduced(path, role, reduce):
    operands = np.random.default_rng(0).integers(-9, 9, (4, 5)).astype("i4" if "(b" in role else "f4")
    whole = record_parts(path, [Part(row, Placement(role, range(4))) for row in operands], keep="*").tensor("x", 0)
    np.testing.assert_array_equal(whole.values(), reduce(operands, axis=0))
    assert whole.summary.max == reduce(operands, axis=0).max()


def test_a_partial_tensor_without_values_is_not_recorded(path):
    trace = record_parts(path, [Part(np.ones(2), "sbp=P ranks=0-1")] * 2)
    assert trace.tensor("x", 0, rank=1).summary.max == 1
    with pytest.raises(steptape.NotRecorded, match="partial"):
        _ = trace.tensor("x", 0).summary
    assert "partial" in steptape_command("check", path, "--watch", "max_gt(param=1.5)", status=3).stdout


def test_oneflows_cut_and_device_names(path):
    whole, placement = weight(0), Placement("S(0)", devices="0:0-3")
    trace = record_parts(path, [Part(rows, placement, whole.shape) for rows in np.array_split(whole, 4)], keep="*")
    np.testing.assert_array_equal(trace.tensor("x", 0).values(), whole)
    part = trace.tensor("x", 0, rank=2)
    assert (part.shape, part.whole_shape, part.placement) == ((2, 3), (10, 3), placement)
    np.testing.assert_array_equal(trace.tensor("x", 0)[2:9, 1], whole[2:9, 1])


def test_rules_and_debuggers_see_the_whole_or_one_rank(path):
    record_job(path)
    whole, last_rows = weight(2), weight(2)[9:]
    rule = ["--watch", "mean_lt(param=9) on split", "--steps", "2"]
    for options, rank, values in ([], None, whole), (["--rank", 3], 3, last_rows):
        (hit,) = steptape_json("check", path, *rule, *options, status=1)["hits"]
        assert (hit["rank"], hit["params"][0]["actual_value"]) == (rank, pytest.approx(values.mean(), rel=1e-5))
        shown = steptape_json("show", path, "split", "--step", 2, *options)
        np.testing.assert_array_equal(np.float32(shown["values"]).reshape(shown["shape"]), values)
        session = steptape_command("debug", path, "--batch", "-e", "goto 3", "-e", "print split", *options).stdout
        assert f"[{len(values)}, 3]" in session
        timeline = steptape.open(path, rank=rank).timeline()
        timeline.goto(3, "grad")
        np.testing.assert_array_equal(timeline.tensor("split").values(), values)
    change = steptape.open(path).tensor("split", 2).change
    assert change.abs_mean == pytest.approx(np.abs(weight(2) - weight(1)).mean(), rel=1e-5)


@pytest.mark.parametrize(("options", "shape"), [([], (10, 3)), (["--rank", 3], (1, 3))])
def test_replay_sends_the_whole_or_one_rank(path, tmp_path, options, shape):
    (tmp_path / "script").write_text("step 1\nvalues split")
    files = ["--script", tmp_path / "script", "--transcript", tmp_path / "transcript"]
    steptape_command("replay", record_job(path), *files, *options)
    (sent,) = [line for line in (tmp_path / "transcript").read_text().splitlines() if line.startswith("> SendTensors")]
    assert f"dims: {list(shape)}" in sent
    assert f"{weight(0)[-shape[0], 0]:.5f}"[:-1] in sent


def test_a_name_that_means_another_tensor_on_each_rank_needs_a_rank(path):
    trace = steptape.open(record_job(path))
    with pytest.raises(ValueError, match="rank"):
        trace.tensor("grad", 0)
    assert [trace.tensor("grad", 0, rank=rank).values()[0] for rank in trace.ranks] == [0, 1, 2, 3]


@pytest.mark.parametrize("asked_of", [[], ["--rank", 0], ["sum.done"]])
def test_why_crosses_to_the_rank_that_sent_it(path, asked_of):
    origin = steptape_json("why", record_job(path, nan_on=2), *asked_of, status=1)["origin"]
    assert (origin["rank"], origin["step"], origin["tensor"]) == (2, BAD_STEP, "grad")


def test_why_does_not_blame_a_rank_for_what_a_missing_one_sent(path):
    found = steptape_json("why", record_job(path, nan_on=2, without=[2]), status=1)
    assert found["outside"] == "not_recorded"
    assert "rank 2" in found["message"]


@pytest.mark.parametrize(("world", "odd", "by_majority"), [(4, 0, True), (3, 2, True), (2, 1, False)])
def test_a_drift_is_outvoted_where_there_is_a_majority(path, world, odd, by_majority):
    report = steptape.open(record_job(path, world, drift_on=odd, keep=[])).diff_ranks()
    assert (report.first.step, report.first.tensor, report.first.rank) == (BAD_STEP, "copy", odd)
    assert (report.equal, report.outliers, report.by_majority) == (False, [odd], by_majority)
    assert steptape.open(path).diff_ranks(steps="0-2").equal


def test_runs_with_another_sharding_are_compared_whole(tmp_path):
    one, three, four = (record_job(tmp_path / str(world), world, keep=[]) for world in (1, 3, 4))
    assert steptape.diff(one, four, include="parameters").equal
    assert steptape.diff(three, four, include="parameters").equal
    first = steptape.diff(one, record_job(tmp_path / "odd", drift_on=0), include="parameters").first
    assert (first.step, first.tensor) == (BAD_STEP, "copy")


def test_folders_are_opened_together(tmp_path):
    for rank in range(4):
        record_rank(tmp_path / f"node{rank // 2}/trace", rank, 4)
    folders = [tmp_path / "node0/trace", tmp_path / "node1/trace"]
    for opened in (tmp_path, folders, ":".join(map(str, folders))):
        np.testing.assert_array_equal(steptape.open(opened).tensor("split", 1).values(), weight(1))
    assert steptape_json("diff", tmp_path, "--ranks")["equal"]
    assert steptape.open(folders[1]).missing_ranks == [0, 1]


@pytest.mark.parametrize("missing", [0, 2])
def test_a_missing_rank_is_named_and_the_rest_is_readable(path, missing):
    trace = steptape.open(record_job(path, without=[missing]))
    assert steptape_json("info", path)["missing_ranks"] == trace.missing_ranks == [missing]
    for command in (["check"], ["diff", "--ranks"]):
        assert f"rank {missing} is missing" in steptape_command(*command, path, status=3).stdout
    assert f"rank {missing} is missing" in steptape_command("verify", path, status=1).stdout
    with pytest.raises(steptape.NotRecorded, match=f"rank {missing}"):
        trace.tensor("split", 1).values()
    np.testing.assert_array_equal(trace.tensor("copy", 1).values(), weight(1))
    np.testing.assert_array_equal(trace.tensor("split", 1, rank=1).values(), weight(1)[3:6])


def test_a_rank_of_another_run_is_named_and_never_joined(path):
    record_job(path, without=[1])
    record_rank(path, 1, 4, run_id="other")
    assert steptape_json("info", path)["other_runs"] == [{"ranks": [1], "run_id": "other", "world_size": 4}]
    assert "another run (run id 'other'" in steptape_command("check", path, status=3).stdout
    with pytest.raises(steptape.NotRecorded, match="rank 1"):
        steptape.open(path).tensor("split", 1).values()
    np.testing.assert_array_equal(steptape.open(path, rank=1).tensor("split", 1).values(), weight(1)[3:6])


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        (Part(np.ones(3), "sbp=S(0) ranks=0-1", [4]), r"rank 1.*\[3\]"),
        (Part(np.ones(2), "sbp=S(0) ranks=0-1", [5]), r"\[4\] to rank 0.*\[5\] to rank 1"),
        (Part(np.ones(2, "f4"), "sbp=S(0) ranks=0-1", [4]), "float32"),
        (Part(np.ones(4), "sbp=B ranks=0-1"), "places it"),
        (np.ones(2), "does not place it"),
    ],
)
def test_a_part_that_does_not_fit_is_named(path, odd, cause):
    trace = record_parts(path, [Part(np.ones(2), "sbp=S(0) ranks=0-1", [4]), odd], keep="*")
    with pytest.raises(steptape.NotRecorded, match=cause):
        trace.tensor("x", 0).values()
    assert all(trace.tensor("x", 0, rank=rank).values().min() == 1 for rank in (0, 1))
    assert steptape_json("check", path, "--watch", "max_gt(param=2)", status=3)["not_recorded"]


def test_a_rank_that_stopped_early_lags(path):
    record_job(path, without=[3])
    record_rank(path, 3, 4, steps=2)
    assert steptape_json("info", path)["lagging_ranks"] == [3]
    assert "not all ranks have steps 2-4" in steptape_command("diff", "--ranks", path, status=3).stdout
    assert steptape_json("diff", "--ranks", path, "--steps", "0-1")["equal"]
    with pytest.raises(steptape.NotRecorded, match="rank 3"):
        steptape.open(path).tensor("split", 2).values()


@pytest.mark.parametrize("short", [0, 2])
def test_a_rule_on_wholes_is_undecided_where_any_rank_lacks_the_step(path, short):
    record_job(path, without=[short])
    record_rank(path, short, 4, steps=2)
    report = steptape_json("check", path, "--watch", "max_gt(param=9) on split", status=3)
    assert f"rank {short}" in report["not_recorded"][0]["reason"]


def test_diff_blames_the_rank_that_sent_the_difference(tmp_path):
    report = steptape.diff(record_job(tmp_path / "a"), record_job(tmp_path / "b", nan_on=2))
    assert (report.first.rank, report.first.step, report.first.tensor) == (2, BAD_STEP, "grad")


def test_diff_goes_on_without_a_rank_that_has_no_steps(tmp_path):
    record_rank(record_job(tmp_path / "b", without=[0]), 0, 4, steps=0)
    report = steptape.diff(record_job(tmp_path / "a"), tmp_path / "b")
    assert (report.equal, report.steps, report.not_recorded) == (None, 5, 1)


def record_held(path, rank, world, held, *, steps=3, **options):
    """`held` gives the parameters of a step."""
    with steptape.Recorder(path, rank=rank, world_size=world, keep="*", **options) as rec:
        for _ in range(steps):
            with rec.step() as step:
                for name, value in held(step.number).items():
                    rec.parameter(name, value)


def test_pipelines_are_compared_stage_by_stage(tmp_path):
    def pipeline(name, world, error=0):
        for rank in range(world):
            stages = {"first": 0} if rank < world / 2 else {"second": error}
            stages = {"first": 0, "second": 0} if world == 1 else stages
            record_held(tmp_path / name, rank, world, lambda step, s=stages: {n: weight(step) + s[n] for n in s})
        return tmp_path / name

    assert steptape.diff(pipeline("one", 1), pipeline("two", 2)).equal
    first = steptape.diff(tmp_path / "two", pipeline("four", 4, error=1), include="second").first
    assert (first.tensor, first.rank) == ("second", 2)


def test_stages_that_start_from_the_same_ones_are_no_replicas(path):
    for rank in range(3):
        record_held(path, rank, 3, lambda step, r=rank: {"w": weight(r), "norm": np.ones(2) + step * r})
    assert steptape.open(path).diff_ranks().first is None


def launch(path, ranks, offset, world=4, **options):
    """Each element of `w` tells its step and launch."""
    for rank in ranks:
        part = lambda step: {"w": Part(np.float32([offset + step]), f"sbp=S(0) ranks=0-{world - 1}", [world])}  # noqa: E731
        record_held(path, rank, world, part, **options)


@pytest.mark.parametrize("start_step", [0, 1])
def test_a_rank_that_missed_a_restart_is_not_joined_with_the_others(path, start_step):
    launch(path, range(4), 0)
    launch(path, range(3), 100, start_step=start_step)
    with pytest.raises(steptape.NotRecorded, match="rank 3"):
        steptape.open(path).tensor("w", 2).values()
    assert steptape.open(path, attempt=0).tensor("w", 2).values().tolist() == [2] * 4
    assert steptape.open(path).problems == ["the latest attempt is missing from rank 3"][:start_step]


def test_attempts_are_paired_whatever_their_numbers(path):
    launch(path, range(4), 0)
    launch(path, range(3), 50, steps=0, start_step=3)
    launch(path, range(4), 100, start_step=3)
    launch(path, range(4), 200, start_step=5)
    trace = steptape.open(path)
    assert [set(trace.tensor("w", step).values()) for step in (2, 3, 5)] == [{2}, {103}, {205}]


def test_a_drift_stays_visible_when_only_others_restart(path):
    record_job(path, drift_on=3)
    record_job(path, without=[3], start_step=5, steps=1)
    assert steptape.open(path).diff_ranks().outliers == [3]


def test_ranks_that_a_restart_moved_are_read_from_their_new_node(tmp_path):
    launch(tmp_path / "node0", [0, 1], 0)
    launch(tmp_path / "node1", [2, 3], 0)
    launch(tmp_path / "node0", [0, 1], 100, start_step=2)
    launch(tmp_path / "node2", [2, 3], 100, start_step=2)
    trace = steptape.open(tmp_path)
    assert trace.tensor("w", 2).values().tolist() == [102] * 4
    assert "node1' are left out" in trace.problems[0]


def test_a_resume_on_fewer_ranks_is_one_run(path):
    record_job(path, steps=3)
    record_job(path, 2, start_step=2, run_id="again")
    assert steptape_json("diff", "--ranks", path)["equal"]
    assert steptape_json("check", path)["not_recorded"] == steptape_json("info", path)["lagging_ranks"] == []
    np.testing.assert_array_equal(steptape.open(path).tensor("split", 1).values(), weight(1))


def test_damage_to_one_rank_leaves_the_others(path):
    record_job(path, nan_on=2)
    for file in path.glob("rank0-*.steps"):
        file.write_bytes(b"no trace")
    report = steptape_json("check", path, status=1)
    assert (report["hits"][0]["rank"], report["not_recorded"][0]["rank"]) == (2, 0)
    assert steptape_json("why", path, status=1)["origin"]["rank"] == 2
    np.testing.assert_array_equal(steptape.open(path).tensor("copy", 1).values(), weight(1))


@pytest.mark.slow
def test_more_ranks_than_open_files(path):
    record_job(path, 300, steps=BAD_STEP + 1, nan_on=250, drift_on=17)
    limited = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))}
    assert steptape_json("why", path, "--rank", 0, status=1, **limited)["origin"]["rank"] == 250
    assert steptape_json("diff", "--ranks", path, status=1, **limited)["outliers"] == [17]
    assert steptape_json("show", path, "split", "--step", 0, **limited)["shape"] == [10, 3]
    assert steptape_json("verify", path, **limited)["gaps"] == []


def test_parquet_is_read_by_duckdb(path, tmp_path):
    record_job(path, nan_on=2)
    table = tmp_path / "it's.parquet"
    assert steptape_json("export", path, "--format", "parquet", "-o", table)["rows"] == 4 * 5 * 6
    summaries = duckdb.read_parquet(str(table))
    assert summaries.filter("nan > 0 and op_type = 'log'").select("rank, step, max").fetchall() == [(2, BAD_STEP, None)]
    rows = summaries.filter("tensor = 'split' and step = 1").order("rank").select("shape, max, fingerprint").fetchall()
    assert [row[:2] for row in rows] == [([*part.shape], part.max()) for part in np.split(weight(1), [3, 6, 9])]
    assert sum(row[2] for row in rows) % 2**64 == steptape.open(path).tensor("copy", 1).summary.fingerprint
    assert "exists" in steptape_command("export", path, "--format", "parquet", "-o", table, status=2).stderr


def test_an_export_says_what_it_lacks(path, tmp_path):
    written = steptape.open(record_job(path, without=[1])).export(tmp_path / "t.parquet", format="parquet", steps="1")
    assert (written.rows, written.ranks) == (3 * 6, [0, 2, 3])
    assert "rank 1 is missing" in written.not_recorded[0]


def test_a_folder_of_several_runs_is_not_one_trace(tmp_path):
    shutil.copytree(record_job(tmp_path / "a", 2), tmp_path / "b")
    assert "hold the same ranks" in steptape_command("info", tmp_path, status=2).stderr
