import array
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import steptape

DTYPES = [
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
    ">f4",
    "complex64",
    "complex128",
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
]


def recorded(path, *values):
    with steptape.Recorder(path, keep="*", strict=True) as rec, rec.step():
        rec.op("op", outputs=values)
    return steptape.open(path).tensors(0)


def test_the_basic_program(path):
    w, y = np.ones((2, 2), np.float32), np.array([1.0, 5.0])
    with steptape.Recorder(path, keep="fc.weight") as rec:
        for _ in range(4):
            with rec.step():
                w += 1
                rec.op("Default/fc/MatMul-op1", type="MatMul", inputs=["fc.weight"], outputs=[y], stream=0, task=3)
                rec.parameter("fc.weight", w)
                rec.overflow(stream=0, task=3)
    trace = steptape.open(path)
    assert trace.steps == [0, 1, 2, 3]
    tensor = trace.tensor("fc.weight", step=3)
    assert (tensor.summary.max, tensor.change) == (5, steptape.Change(1, 1))
    np.testing.assert_array_equal(tensor.values(), w, strict=True)
    output = trace.tensor("Default/fc/MatMul-op1:0", step=3)
    assert output.place.source.startswith(f"{__file__}:")
    assert trace.step(3).ops[0].overflowed
    with pytest.raises(steptape.NotRecorded, match="keep"):
        output.values()


@given(st.data(), st.sampled_from(DTYPES), arrays.array_shapes(min_dims=0, min_side=0, max_side=9), st.integers(0, 999))
def test_any_array_reads_back_with_numpys_statistics(tmp_path_factory, data, dtype, shape, seed):
    random = np.random.default_rng(seed)
    numbers = random.normal(3, 20, size=shape) * random.choice([0, 1, 1, 1, 1, 1, np.nan, np.inf], size=shape)
    with np.errstate(all="ignore"):
        whole = np.asarray(numbers * (1 - 2j) if np.dtype(dtype).kind == "c" else numbers).astype(dtype)
    view = np.asarray(whole[data.draw(arrays.basic_indices(shape))], dtype=dtype).T
    (tensor,) = recorded(tmp_path_factory.mktemp("array"), view)

    packed = view.astype(view.dtype.newbyteorder("="), order="C")
    assert (tensor.shape, tensor.values().dtype, tensor.values().tobytes()) == (
        view.shape,
        packed.dtype,
        packed.tobytes(),
    )
    flat = packed.ravel().view(packed.real.dtype).astype(np.float64)
    finite, summary = flat[np.isfinite(flat)], tensor.summary
    assert (summary.count, summary.nan, summary.positive_inf, summary.zero, summary.negative) == (
        flat.size,
        np.isnan(flat).sum(),
        np.isposinf(flat).sum(),
        (flat == 0).sum(),
        (finite < 0).sum(),
    )
    if finite.size > 1:
        assert (summary.min, summary.max) == (finite.min(), finite.max())
        assert summary.mean == pytest.approx(finite.mean(), abs=1e-6 * np.abs(finite).mean())
        assert (summary.std, summary.l2) == pytest.approx((finite.std(ddof=1), np.linalg.norm(finite)), rel=1e-5)


def test_takes_buffers_dlpack_lists_and_fields(path):
    class OnlyDLPack:
        def __dlpack__(self, **options):
            return np.arange(3).__dlpack__(**options)

    fields = np.array([(9, 0), (9, 1), (9, 2)], dtype=[("a", "u1"), ("b", "f4")])
    tensors = recorded(path, array.array("h", [0, 1, 2]), OnlyDLPack(), [0, 1, 2], fields["b"])
    assert [tensor.values().tolist() for tensor in tensors] == [[0, 1, 2]] * 4


def test_what_cannot_be_read_is_skipped_with_its_reason(path):
    for tensor, reason in zip(
        recorded(path, None, np.array(["text"]), [[1], [1, 2]]), ["None", "<U4", "ValueError"], strict=True
    ):
        with pytest.raises(steptape.NotRecorded, match=reason):
            _ = tensor.summary
    assert len(steptape.open(path).check("nan").not_recorded) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_steps": "1-x"}, "keep_steps: bad steps"),
        ({"keep": 3}, "keep is 3"),
        ({"every": 0}, "at least 1"),
        ({"every": 1.5}, "whole number"),
        ({"queue": "lots"}, "queue: 'lots' is not a size"),
        ({"max_stall": -1}, "number of seconds"),
        ({"if_exists": "overwrite"}, "ever overwritten"),
    ],
)
def test_a_wrong_option_raises_at_the_start(path, options, message):
    with pytest.raises(ValueError, match=message):
        steptape.Recorder(path, **options)
    assert not path.exists()


def test_an_unknown_option_gets_the_nearest(path):
    with pytest.raises(TypeError, match="Did you mean keep_steps"):
        steptape.Recorder(path, keep_step=1)


def test_a_wrong_call_is_logged_once_unless_strict(path, capfd):
    with steptape.Recorder(path) as rec, rec.step():
        for _ in range(3):
            rec.op("a", phase="sideways")
        rec.op("b", stream="zero")
    assert rec.stats.faults == 4
    assert capfd.readouterr().err.count("steptape: ") == 2
    assert "sideways" in steptape.open(path).check().not_recorded[0].reason
    with (
        steptape.Recorder(path, strict=True) as rec,
        rec.step(),
        pytest.raises(steptape.RecordingError, match="sideways"),
    ):
        rec.op("a", phase="sideways")


def test_events_have_only_the_documented_kinds_and_ids_only_for_an_overflow(path):
    with steptape.Recorder(path, trigger="nan") as rec:
        for value in (1.0, 2.0, np.nan):
            with rec.step():
                rec.op("a", outputs=np.float32(value), stream=0, task=3)
                rec.parameter("w", np.full(2, value))
        with rec.step():
            rec.overflow(stream=0, task=3)
            rec.op("b", phase="sideways")
    trace = steptape.open(path)
    assert trace.tensor("w", 1).has_values  # The trigger kept it, and the mark that says so is no event for users.
    events = [(event.step, event.kind, event.stream, event.task) for event in trace.events()]
    assert events == [(2, "trigger", None, None), (3, "overflow", 0, 3), (3, "dropped", None, None)]


def test_a_gap_says_where_the_damage_is(path):
    recorded(path, [1])
    (file,) = path.glob("*.steps")
    contents = bytearray(file.read_bytes())
    contents[middle := len(contents) // 2] ^= 0xFF
    file.write_bytes(contents)
    (gap,) = steptape.open(path).gaps
    assert gap.file == str(file)
    assert gap.offset <= middle < gap.offset + gap.bytes
    assert str(gap).startswith(gap.file)
    assert str(gap).endswith(gap.cause)


def test_reading_errors_are_the_builtin_ones_too(path):
    with pytest.raises(FileNotFoundError):
        steptape.open(path)
    recorded(path, [1])
    with pytest.raises(FileExistsError):
        steptape.Recorder(path, if_exists="error")
    trace = steptape.open(path)
    with pytest.raises(LookupError, match="Did you mean op"):
        trace.tensor("po", step=0)
    with pytest.raises(steptape.NotRecorded, match="Its steps are: 0"):
        trace.tensor("op", step=1)
    with pytest.raises(ValueError, match="step is -1"):
        trace.tensor("op", step=-1)


def test_ranks_come_from_the_launcher_and_secrets_stay_out(path, monkeypatch):
    for name, value in {
        "WORLD_SIZE": "2",
        "TORCHELASTIC_RUN_ID": "job",
        "OMP_NUM_THREADS": "3",
        "HF_TOKEN": "secret",
    }.items():
        monkeypatch.setenv(name, value)
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        with steptape.Recorder(path) as rec, rec.step():
            rec.log("rank", rank)
    trace = steptape.open(path)
    assert [trace.tensor("rank", 0, rank=rank).values() for rank in trace.ranks] == [0, 1]
    with pytest.raises(ValueError, match="has 2 ranks"):
        trace.tensor("rank", 0)
    attempt = trace.attempts[0]
    assert (attempt.run_id, attempt.environment["env.OMP_NUM_THREADS"]) == ("job", "3")
    assert "secret" not in attempt.environment.values()


def test_each_thread_has_its_own_tagged_step(path):
    def serve(request):
        with rec.step(tags={"request": request}):
            rec.op("reply", outputs=np.full(50_000, request))

    with steptape.Recorder(path, strict=True) as rec, ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(100)))
    trace = steptape.open(path)
    assert len(trace.steps) == 100
    assert all(trace.tensor("reply", step).summary.max == int(trace.step(step).tags["request"]) for step in trace.steps)


def test_a_recorder_that_is_never_closed_finishes_at_exit(path):
    program = "import os, steptape; rec = steptape.Recorder('run'); os.chdir('/'); rec.step(); rec.log('loss', 1)"
    subprocess.run([sys.executable, "-c", program], cwd=path.parent, check=True)
    trace = steptape.open(path)
    assert (trace.attempts[0].finished, trace.tensor("loss", 0).values()) == (True, 1)


def test_a_late_number_names_its_step_and_an_op_may_insist_on_its_values(path):
    with steptape.Recorder(path) as rec:
        for _ in range(3):
            with rec.step():
                rec.op("kept", outputs=np.float32([1, 2]), keep=True)
                rec.op("summarised", outputs=np.float32([3]))
        rec.log("loss", np.float32(0.5), step=1)
        assert rec.stats.faults == 0
        rec.log("weights", np.ones(2), step=1)
        rec.log("loss", 1.0, step=3)
        assert rec.stats.faults == 2
    trace = steptape.open(path)
    assert [(event.step, event.name, event.value) for event in trace.events() if event.kind == "scalar"] == [
        (1, "loss", 0.5)
    ]
    assert (trace.tensor("kept", 2).values().tolist(), trace.tensor("summarised", 2).has_values) == ([1, 2], False)


def test_a_disabled_recorder_does_not_read_a_late_number(path):
    reads = []

    class OnADevice:
        def __getattr__(self, name):
            reads.append(name)
            raise AttributeError(name)

    steptape.Recorder(path, enabled=False).log("loss", OnADevice(), step=0)
    assert reads == []


def test_an_op_that_ended_without_a_record_is_not_taken_for_a_hang(path):
    with steptape.Recorder(path, strict=True) as rec, rec.step():
        rec.begin_op("load")
        inside = steptape.open(path).attempts[0].threads[0]
        rec.end_op("load")
        after = steptape.open(path).attempts[0].threads[0]
    assert [(each.where, each.op) for each in (inside, after)] == [("inside_op", "load"), ("after_op", "load")]


def test_a_disabled_recorder_writes_nothing(path):
    with steptape.Recorder(path, enabled=False) as rec, rec.step():
        rec.op("a", outputs=[1])
    assert not path.exists()
