"""Checkpoints and arrays."""

import json
import zlib

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import steptape
from support.commands import steptape_command
from support.dumps import BFLOAT16, ckpt_entry, write
from support.importing import imported, ops_of, same

WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)
CKPT = b"".join(
    [
        ckpt_entry("fc.weight", (2, 3), "Float32", WEIGHT.tobytes()[:16]),
        ckpt_entry("fc.weight", (2, 3), "Float32", WEIGHT.tobytes()[16:]),
        ckpt_entry("learning_rate", (0,), "Float64", np.float64(0.5).tobytes()),
        ckpt_entry("scalar", (), "BFloat16", b"\xc0\x3f"),
        ckpt_entry("empty", (0,), "Int32", b""),
        ckpt_entry("note", (), "str", "hi".encode("utf-32-le")),
        ckpt_entry("bn.moving_mean", (1,), "Int8", b"\xff"),
    ]
)


def with_trailer(body):
    return body + b"crc_num" + zlib.crc32(body).to_bytes(10, "big")


@pytest.mark.parametrize("contents", [CKPT, with_trailer(CKPT)], ids=["plain", "with a checksum"])
def test_a_checkpoint_with_slices_and_scalars(tmp_path, path, contents):
    trace, _, (note,) = imported(path, write(tmp_path / "lenet-10_1875.ckpt", contents))
    expected = {
        "fc.weight": (WEIGHT, "parameter"),
        "learning_rate": (np.array(0.5), "state"),
        "scalar": (np.array(1.5, BFLOAT16), "parameter"),
        "empty": (np.int32([]), "parameter"),
        "bn.moving_mean": (np.int8([-1]), "state"),
    }
    for name, (array, kind) in expected.items():
        assert (same(trace.tensor(name, 0).values(), array), trace.tensor(name, 0).kind) == (True, kind)
    assert note.endswith("is not recorded: its type is str.")


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (CKPT[:-3], "it is cut short or damaged after its tensor note"),
        (with_trailer(CKPT).replace(b"\xc0\x3f", b"\xc0\x3e"), "it fails its checksum"),
    ],
    ids=["cut", "changed"],
)
def test_a_damaged_checkpoint_gives_what_it_can(tmp_path, path, contents, cause):
    trace, causes, _ = imported(path, write(tmp_path / "a.ckpt", contents), status=1)
    assert causes["a.ckpt"].startswith(cause)
    assert same(trace.tensor("fc.weight", 0).values(), WEIGHT)
    assert cause in steptape_command("export", path, "--format", "npy", "-o", tmp_path / "out", status=3).stdout


def test_a_missing_shard_is_noticed(tmp_path, path):
    for shard in (1, 3):
        write(
            tmp_path / f"in/model-0000{shard}-of-00003.safetensors",
            safetensors.torch.save({f"w{shard}": torch.ones(1)}),
        )
    _, causes, _ = imported(path, tmp_path / "in", status=1)
    cause = "only 2 of its checkpoint's 3 files are here. The first that is missing is model-00002-of-00003.safetensors"
    assert causes == {"model-00001-of-00003.safetensors": cause}
    assert "only 2 of" in steptape_command("check", path, "--watch", "nan", status=3).stdout


def test_safetensors_in_shards_and_series(tmp_path, path):
    dtypes = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.half, torch.bfloat16, torch.float8_e4m3fn]
    for step in (500, 1000):
        folder = tmp_path / f"run-7/checkpoint-{step}"
        folder.mkdir(parents=True)
        for shard, dtype in enumerate(dtypes, 1):
            file = folder / f"model-{shard:05}-of-00007.safetensors"
            safetensors.torch.save_file({str(dtype): torch.tensor([0, 1, step // 500]).to(dtype)}, file)
    trace, _, _ = imported(path, tmp_path / "run-7")
    assert (trace.steps, trace.step(500).tags) == ([500, 1000], {"source": "checkpoint-500"})
    for dtype in dtypes:
        expected = torch.tensor([0, 1, 2]).to(dtype).view(torch.uint8).numpy().tobytes()
        tensor = trace.tensor(str(dtype), 1000)
        assert (f"torch.{tensor.dtype}", tensor.values().tobytes()) == (str(dtype), expected)


def test_a_cut_safetensors_file(tmp_path, path):
    contents = safetensors.torch.save({"a": torch.ones(2), "b": torch.ones(2)})
    trace, causes, _ = imported(path, write(tmp_path / "weights", contents[:-1]), status=1)
    assert causes == {"weights": "b: the file is cut short before its end"}
    assert (trace.tensor("a", 0).has_values, trace.tensor("b", 0).has_summary) == (True, False)


def test_checkpoints_whose_names_give_no_steps_count_from_0(tmp_path, path):
    names = ["net-10_5.ckpt", "net-2_9.ckpt", "net-2_10.ckpt"]
    files = [write(tmp_path / name, ckpt_entry("w", (), "Int8", bytes([i]))) for i, name in enumerate(names)]
    trace, _, _ = imported(path, *files)
    assert [trace.tensor("w", step).values() for step in trace.steps] == [1, 2, 0]
    assert trace.check("tensor_change_too_large(abs_mean_update_ratio_gt=0.5)", steps=1).hit_count == 1
    files = [file.rename(tmp_path / name) for file, name in zip(files, ["before.ckpt", "after.ckpt"], strict=False)]
    trace, _, _ = imported(tmp_path / "two", *files)
    assert [trace.tensor("w", step).values() for step in trace.steps] == [0, 1]


def test_checkpoints_do_not_say_what_spoiled_them(tmp_path, path):
    for run, last in (("good", 2.0), ("bad", np.nan)):
        for step, value in ((100, 1.0), (200, last)):
            write(tmp_path / f"{run}/step_{step}.safetensors", safetensors.torch.save({"w": torch.tensor([value])}))
    write(tmp_path / "bad/net-graph.meta", "")
    bad, good = imported(path, tmp_path / "bad")[0], imported(tmp_path / "other", tmp_path / "good")[0]
    assert "Its step has no gradients" in bad.check().hits[0].message
    assert "does not show what wrote to it" in steptape.diff(good, bad).message


NUMBERS = st.one_of(
    arrays.boolean_dtypes(),
    *(kind() for kind in (arrays.integer_dtypes, arrays.unsigned_integer_dtypes)),
    *(kind() for kind in (arrays.floating_dtypes, arrays.complex_number_dtypes)),
)


@given(
    st.lists(arrays.arrays(NUMBERS, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)), min_size=1, max_size=4),
    st.sampled_from("CF"),
)
@pytest.mark.slow
def test_any_array_that_numpy_saves(tmp_path_factory, given_arrays, order):
    folder = tmp_path_factory.mktemp("arrays")
    named = {f"a{i}": np.array(array, order=order) for i, array in enumerate(given_arrays)}
    for name, array in named.items():
        write(folder / f"source/{name}.npy", array)
    np.savez(folder / "source/stored.npz", **named)
    np.savez_compressed(folder / "source/packed.npz", **named)
    trace, _, _ = imported(folder / "run", folder / "source")
    for name, array in named.items():
        for prefix in ("", "stored/", "packed/"):
            assert same(trace.tensor(prefix + name, 0).values(), array.astype(array.dtype.newbyteorder("=")))


def saved_in_turn(file, *given_arrays):
    with file.open("wb") as opened:
        for array in given_arrays:
            np.save(opened, array)
    return file


def test_each_array_of_a_npy_file_is_a_call(tmp_path, path):
    expected = [WEIGHT, np.float64([np.nan]), np.int8([]), WEIGHT.T]
    trace, _, _ = imported(path, saved_in_turn(tmp_path / "log.npy", *expected))
    assert all(same(tensor.values(), array) for tensor, array in zip(trace.tensors(0), expected, strict=True))
    assert [(hit.tensor, hit.call) for hit in trace.check("nan").hits] == [("log", 1)]


@pytest.mark.parametrize(
    ("second", "damage", "cause"),
    [
        (WEIGHT, lambda whole: whole[:-1], "array 3: it is cut short"),
        (WEIGHT, lambda whole: whole + b"rest", "it ends in 4 bytes of no array"),
        (np.array([None]), lambda whole: whole, "more arrays follow array 2"),
    ],
)
def test_no_later_part_of_a_npy_file_is_dropped_silently(tmp_path, path, second, damage, cause):
    file = saved_in_turn(tmp_path / "log.npy", WEIGHT, second, WEIGHT)
    trace, causes, _ = imported(path, write(file, damage(file.read_bytes())), status=1)
    assert causes["log.npy"].startswith(cause)
    assert same(trace.tensor("log", 0).values(), WEIGHT)


def test_folders_of_arrays_are_steps_and_ranks(tmp_path, path):
    for rank in range(2):
        for step in (9, 10):
            for layer in (10, 9):
                value = np.nan if (rank, step, layer) == (1, 10, 9) else 1.0
                write(tmp_path / f"out/rank{rank}/iter_{step}/layer{layer}.npy", np.float32([value]))
    trace, _, _ = imported(path, tmp_path / "out")
    assert (trace.ranks, trace.steps, list(ops_of(trace, 9))) == ([0, 1], [9, 10], ["layer9", "layer10"])
    assert [(hit.rank, hit.step, hit.tensor) for hit in trace.check().hits] == [(1, 10, "layer9")]


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_pickles_and_strangers(tmp_path, path):
    source = write(tmp_path / "source/good.npy", WEIGHT).parent
    np.save(source / "objects.npy", np.array([Trap(tmp_path / "sprung")], object))
    torch.save({"w": Trap(tmp_path / "sprung")}, source / "model.pt")
    torch.save({}, source / "lightning.ckpt")
    np.savez(source / "cut.npz", w=WEIGHT)
    write(source / "cut.npz", (source / "cut.npz").read_bytes()[:-30])
    write(source / "config.json", "{}")
    (source / "loop").symlink_to(source)
    (source / "gone.npy").symlink_to("nowhere")
    trace, causes, _ = imported(path, source, status=1)
    assert {name: cause.partition(":")[0].partition(",")[0] for name, cause in causes.items()} == {
        "model.pt": "it is a pickle",
        "lightning.ckpt": "it is a PyTorch pickle",
        "cut.npz": "it is cut short",
        "config.json": "it is of no known format",
        "gone.npy": "it cannot be read",
    }
    assert trace.tensor("good", 0).has_values
    with pytest.raises(steptape.NotRecorded, match=r"its dtype is \|O"):
        trace.tensor("objects", 0).values()
    assert not (tmp_path / "sprung").exists()


@pytest.fixture(scope="module")
def foreign(outside_data):
    folder = outside_data / "foreign"
    return folder, json.loads((folder / "expected.json").read_text())


def assert_holds(tensor, expected, shape):
    values, s = tensor.values(), tensor.summary
    assert (tensor.dtype, list(tensor.shape)) == (expected["dtype"].lower(), shape)
    assert (s.count, s.nan, s.positive_inf + s.negative_inf) == (expected["count"], expected["nan"], expected["inf"])
    assert (s.min, s.max, values.ravel()[:3].tolist()) == (expected["min"], expected["max"], expected["first"])
    assert s.mean == pytest.approx(expected["mean"], abs=1e-6 * s.abs_mean)


def test_outside_checkpoints(tmp_path, foreign):
    folder, expected = foreign
    files = {name: facts for name, facts in expected.items() if name.startswith("ckpt/")}
    assert len(files) == 4
    for name, facts in files.items():
        trace, _, _ = imported(tmp_path / name, folder / name)
        assert len(trace.tensors(0)) == facts["entries"]
        for tensor in facts["tensors"]:
            assert_holds(trace.tensor(tensor["name"], 0), tensor, [] if tensor["dims"] == [0] else tensor["dims"])


@pytest.mark.parametrize("run", ["sync_trans_false", "sync_trans_true"])
def test_outside_dumps_of_version_1_2(path, foreign, run):
    folder, expected = foreign
    trace, _, _ = imported(path, folder / "gpu-dump-1.2" / run)
    files = {name: facts for name, facts in expected.items() if f"/{run}/" in name}
    assert len(files) == sum(each.has_summary for step in trace.steps for each in trace.tensors(step)) > 0
    for name, facts in files.items():
        step = int(name.split("/")[-2].removeprefix("iteration_"))
        assert_holds(trace.tensor(f"{facts['op_name']}:{facts['slot']}", step), facts, facts["shape"])


def test_outside_statistics(path, foreign):
    folder, expected = foreign
    trace, _, _ = imported(path, folder / "statistic/statistic.csv")
    ops = ops_of(trace, 0)
    assert [name for name, op in ops.items() if op.kind == "output"] == expected["statistic/statistic.csv"]["ops"]
    rows = [line.split(",") for line in (folder / "statistic/statistic.csv").read_text().splitlines()[1:]]
    assert len(rows) == expected["statistic/statistic.csv"]["rows"]
    for _, op, _, _, _, io, slot, _, dtype, _, largest, least, norm, _ in rows:
        tensor = trace.tensor(ops[op].inputs[int(slot)] if io == "input" else op, 0)
        s = tensor.summary
        assert (tensor.dtype, s.max, s.min, s.l2) == (dtype, float(largest), float(least), float(norm))


@pytest.mark.parametrize("run", ["Ascend/async", "Ascend/sync", "GPU/sync"])
def test_outside_metadata(tmp_path, path, foreign, run):
    metadata = foreign[0] / "dump-metadata" / run / "rank_0/.dump_metadata"
    write(tmp_path / "rank_0/Net/0/0/A.A-op0.0.0.1.output.0.ND.npy", WEIGHT)
    (tmp_path / "rank_0/.dump_metadata").symlink_to(metadata.resolve())
    settings = json.loads((metadata / "data_dump.json").read_text())["common_dump_settings"]
    environment = imported(path, tmp_path / "rank_0")[0].attempts[0].environment
    assert environment["mindspore.net_name"] == settings["net_name"]
    assert environment.get("mindspore.server_count") == ("1" if "Ascend" in run else None)
