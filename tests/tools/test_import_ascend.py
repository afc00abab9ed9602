"""Ascend and GraphEngine dumps. No real one is at hand, so these are written from the format's description."""

import json
import struct

import numpy as np
import pytest

import steptape
from support.commands import steptape_json
from support.dumps import (
    BFLOAT16,
    TIME,
    ascend_file,
    classic_overflow,
    graph_file,
    newer_overflow,
    on_device,
    operand,
    write,
)
from support.importing import imported, ops_of, same

LAYOUTS = [
    ("NC1HWC0", (18, 19, 2, 3), "float16", 1),
    ("NC1HWC0", (2, 33, 1, 2), "int8", 1),
    ("NC1HWC0_C04", (2, 3, 4, 5), "float16", 1),
    ("NDC1HWC0", (2, 17, 3, 2, 2), "float32", 1),
    ("FRACTAL_Z", (18, 19, 2, 3), "float16", 1),
    ("FRACTAL_Z", (12, 3, 2, 2), "float16", 4),
    ("FRACTAL_Z", (40, 8, 1, 2), "float16", 5),
    ("FRACTAL_Z_3D", (17, 18, 2, 3, 2), "float16", 1),
    ("FRACTAL_Z_C04", (20, 3, 3, 3), "float16", 1),
    ("C1HWNCoC0", (1, 18, 2, 3), "float16", 1),
    ("FRACTAL_NZ", (2, 18, 35), "float16", 1),
    ("FRACTAL_NZ", (2, 3, 5, 40), "int8", 1),
    ("FRACTAL_NZ", (35,), "float32", 1),
    ("FRACTAL_ZZ", (2, 18, 35), "float16", 1),
]


def numbered(shape, dtype):
    count = int(np.prod(shape))
    return (np.arange(count) % (127 if dtype == "int8" else 2039)).astype(dtype).reshape(shape)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "dump/20240102030405/2/model/7/4"


def test_the_fixtures_have_the_documented_offsets():
    filters, matrices = np.zeros((18, 19, 2, 3), np.float16), np.zeros((2, 18, 35), np.float16)
    filters[1, 17, 1, 2] = matrices[1, 17, 34] = 1
    cases = [(filters, "NC1HWC0"), (filters, "FRACTAL_Z"), (matrices, "FRACTAL_NZ")]
    assert [np.nanargmax(on_device(*case)) for case in cases] == [369, 5649, 2834]


def test_each_device_layout_becomes_the_hosts(tmp_path, folder, path):
    for task, (layout, shape, dtype, groups) in enumerate(LAYOUTS):
        host = numbered(shape, dtype)
        ours, other = (operand(on_device(x, layout, groups), layout, shape, groups=groups) for x in (host, host // 2))
        write(folder / f"Op.op{task}.{task}.1.{TIME + task}", ascend_file([other], [ours]))
    trace, causes, notes = imported(path, tmp_path / "dump")
    assert (trace.ranks, trace.steps, causes, notes, trace.check().hits) == ([2], [4], {}, [], [])
    for task, (_, shape, dtype, _) in enumerate(LAYOUTS):
        host = numbered(shape, dtype)
        assert same(trace.tensor(f"op{task}", 4).values(), host), LAYOUTS[task]
        assert same(trace.tensor(ops_of(trace, 4)[f"op{task}"].inputs[0], 4).values(), host // 2)
        assert trace.tensor(f"op{task}", 4).summary.count == host.size


def test_the_order_of_the_hosts_dimensions(tmp_path, folder, path):
    nchw, cube = numbered((2, 19, 3, 4), "float16"), numbered((3, 3, 3, 3), "float16")
    cases = [
        (nchw.transpose(0, 2, 3, 1), on_device(nchw, "NC1HWC0"), "NC1HWC0", None),
        (nchw.transpose(2, 3, 1, 0), on_device(nchw, "FRACTAL_Z"), "FRACTAL_Z", None),
        (cube.transpose(0, 2, 3, 1), on_device(cube, "NC1HWC0"), "NC1HWC0", "NHWC"),
        (nchw[0, :, 0, 0], on_device(nchw[:1, :, :1, :1], "NC1HWC0"), "NC1HWC0", None),
    ]
    outputs = [operand(device, layout, host.shape, stated) for host, device, layout, stated in cases]
    write(folder / f"Op.op.0.1.{TIME}", ascend_file(outputs=outputs))
    trace, _, _ = imported(path, tmp_path / "dump")
    assert all(same(trace.tensor(f"op:{slot}", 4).values(), case[0]) for slot, case in enumerate(cases))


def test_without_a_host_shape_the_graph_gives_it_or_the_padding_stays(tmp_path, path):
    host = numbered((2, 3, 2, 2), "float32")
    root, device = tmp_path / "dump/rank_0", on_device(host, "NC1HWC0")
    graph = graph_file([("Default/Relu-op1", "Relu", [], [host.shape])], {})
    write(root / "graphs/ms_output_trace_code_graph_0.pb", graph)
    write(root / f"Net/0/0/Relu.Relu-op1.3.1.{TIME}.output.0.NC1HWC0.npy", device)
    write(root / f"Net/0/0/Relu.Default_Relu-op2.4.1.{TIME}", ascend_file(outputs=[operand(device, "NC1HWC0")]))
    trace, _, (note,) = imported(path, root)
    assert same(trace.tensor("Default/Relu-op1", 0).values(), host)
    assert same(trace.tensor("Default_Relu-op2", 0).values(), device)
    assert note.endswith("stays in the device's layout NC1HWC0, with its padding: its shape on the host is not known.")


def test_names_ids_edges_and_dtypes(tmp_path, folder, path):
    x, y = np.float32([1, 2]).astype(BFLOAT16), np.int64([[3]])
    write(folder / f"Cast.net_a_b.10.3.{TIME}", ascend_file([operand(x, spare=28)], [operand(y)], "net/a.b"))
    write(folder / f"Mul.old.11.{TIME + 1}", ascend_file([operand(y)], [operand(y.view(np.uint8), dtype=28)]))
    for thread in range(2):
        write(folder / f"Add.ffts.12.3.{TIME + 2}.4.0.{thread}.2", ascend_file(outputs=[operand(y + thread + 1)]))
    header = "Input/Output,Index,Data Size,Data Type,Format,Shape,Max Value,Min Value,Avg Value,Count,Nan Count,"
    statistics = header + "Negative Inf Count,Positive Inf Count\nOutput,0,8,DT_FLOAT16,ND,2x2,5,1,2,4,1,0,0\n"
    write(folder / f"Div.stated.13.3.{TIME + 3}.csv", statistics)
    trace, _, (note,) = imported(path, tmp_path / "dump")
    assert [(op.name, op.op_type, op.stream, op.task, op.inputs) for op in trace.step(4).ops[1:]] == [
        ("net/a.b", "Cast", 3, 10, ("net/a.b/input-0",)),
        ("old", "Mul", None, 11, ("net/a.b",)),
        ("ffts", "Add", 3, 12, ()),
        ("ffts", "Add", 3, 12, ()),
        ("stated", "Div", 3, 13, ()),
    ]
    assert same(trace.tensor("net/a.b/input-0", 4).values(), x)
    assert (trace.tensor("ffts", 4, call=1).values()[0, 0], trace.tensor("stated", 4).summary.nan) == (5, 1)
    assert note.endswith("is not recorded: its dtype is int4.")


def as_json(stream, task):
    units = {"DHA Atomic Add": {"stream_id": 77, "task_id": 77, "status": 0}}
    return json.dumps(units | {"AI Core": {"stream_id": stream, "task_id": task, "status": 32, "pc_start": "0x10"}})


# The header with which MindSpore 1.3's fixed offsets, 337 and 345, find the ids.
HEADER = bytes.fromhex(
    "0a03322e3010e4c5e8bb9187f1021a23080410021a040a02801022120a0c4e6f64655f4f704465627567180420023080103a00320c4e6f64655f"
    "4f704465627567"
)


@pytest.mark.parametrize(
    ("ids", "suffix", "contents", "flagged"),
    [
        ("0.0", "", struct.pack("<Q", 65) + HEADER + classic_overflow(core=(3, 11)).tobytes(), ["b"]),
        ("0.0", "", ascend_file(outputs=[operand(classic_overflow(dha=(3, 10), l2=(4, 11)))]), ["a", "c"]),
        ("0.0", "", ascend_file(outputs=[operand(newer_overflow(4, 11))]), ["c"]),
        ("11.3", "", ascend_file(outputs=[operand(classic_overflow())]), ["b"]),
        ("0.0", ".output.0.json", as_json(3, 10).encode("utf-8-sig"), ["a"]),
    ],
    ids=["classic", "two units", "newer", "by name", "JSON"],
)
def test_overflow_files_are_resolved_to_ops(tmp_path, path, ids, suffix, contents, flagged):
    root = tmp_path / "dump/rank_0"
    for time, (name, stream, task) in enumerate([("a", 3, 10), ("b", 3, 11), ("c", 4, 11)]):
        saturated = ascend_file(outputs=[operand(np.float16([65504]))])
        write(root / f"Net/0/6/Mul.{name}.{task}.{stream}.{TIME + time}", saturated)
    write(root / f"debug_files/6/Opdebug.Node_OpDebug.{ids}.{TIME}{suffix}", contents)
    trace, _, _ = imported(path, root)
    assert [hit.tensor for hit in trace.check("overflow").hits] == flagged
    assert (trace.check().hits[0].tensor, trace.why().chain[-1].tensor) == (flagged[0], flagged[0])


def test_an_overflow_of_an_op_that_was_not_dumped(tmp_path, folder, path):
    write(folder / f"Opdebug.Node_OpDebug.9.1.{TIME}", ascend_file(outputs=[operand(newer_overflow(1, 9))]))
    imported(path, tmp_path / "dump")
    assert steptape_json("check", path, status=1)["hits"][0]["tensor"] == "(unrecorded op, stream 1 task 9)"


def test_graph_engines_trees(tmp_path):
    def dumped(name, *folders):
        for number, inner in enumerate(folders):
            write(tmp_path / name / inner / f"Op.op.1.1.{TIME}", ascend_file(outputs=[operand(np.int32([number]))]))
        return imported(tmp_path / f"{name}-trace", tmp_path / name)[0]

    single = dumped("single", "20240102030405/0", "20240102030406/1")
    assert (single.ranks, single.steps) == ([0, 1], [0])
    by_step = dumped("by-step", "9/20240102030405/0/model/1/0", "10/20240102030409/0/model/1/0")
    assert (by_step.steps, len(by_step.attempts)) == ([9, 10], 1)
    restarted = dumped("restarted", "20240102030405/0/m/1/0", "20240102030405/0/m/1/1", "20240103000000/0/m/1/1")
    assert ([attempt.steps for attempt in restarted.attempts], restarted.tensor("op", 1).values()) == ([[0, 1], [1]], 2)


def test_a_cut_file_gives_no_wrong_values(tmp_path, folder, path):
    whole = ascend_file([operand(np.float32([1]))], [operand(np.float32([2]))], "net/op")
    for task, size in enumerate([len(whole), len(whole) - 1, 20, 0]):
        write(folder / f"Op.op{task}.{task}.1.{TIME + task}", whole.replace(b"net/op", b"net/o%d" % task)[:size])
    trace, causes, _ = imported(path, tmp_path / "dump", status=1)
    assert list(causes.values()) == [
        "it is cut short: its tensors take 8 bytes, and there are 7",
        "it is cut short inside its header, or is no Ascend dump",
        "it is empty",
    ]
    assert trace.tensor("net/o0", 4).values() == 2
    for name in ("net/o1", "op2", "op3"):
        with pytest.raises(steptape.NotRecorded, match="its file is damaged"):
            trace.tensor(name, 4).values()
