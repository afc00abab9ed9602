"""MindSpore's dump folders, written here from their description. tests/interop has real ones."""

import os

import numpy as np
import pytest

import steptape
from support.commands import steptape_command, steptape_json
from support.dumps import BFLOAT16, TIME, contents_of, graph_file, write
from support.importing import imported, ops_of, same

MATMUL, SPLIT, LOG = "Default/net-Net/fc-Dense/MatMul-op1", "Default/net-Net/Split-op2", "Default/net-Net/Log-op3"
BACKWARD, UPDATE = "Gradients/Default/net-Net/MatMul-op4", "Default/optimizer-Momentum/ApplyMomentum-op5"
ORDER = [MATMUL, SPLIT, LOG, BACKWARD, UPDATE]
GRAPH = graph_file(
    [
        ("Default/Load-op9", "Load", ["fc.weight", "cst1"], [(3, 4)]),
        (MATMUL, "MatMul", ["x", "1"], [(2, 4)]),
        (SPLIT, "Split", ["2"], [(2, 2), (2, 2)]),
        ("Default/TupleGetItem-op8", "TupleGetItem", ["3", "cst2"], [(2, 2)]),
        (LOG, "Log", ["4"], [(2, 2)]),
        (BACKWARD, "MatMul", ["x", "5"], [(3, 4)]),
        ("Default/UpdateState-op7", "UpdateState", ["cst1", "1"], []),
        (UPDATE, "ApplyMomentum", ["fc.weight", "moments.fc.weight", "6", "7"], [(3, 4)]),
    ],
    {"fc.weight": (3, 4), "moments.fc.weight": (3, 4), "x": (2, 3)},
    [("cst1", 0), ("cst2", 1)],
)


def run(steps, bad_step=None):
    """For each step, each op's inputs and outputs."""
    weight = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
    for step in range(steps):
        x = np.full((2, 3), -1 if step == bad_step else step + 1, np.float32) + np.float32([0, 0.25, 0.5])
        y = x @ weight
        with np.errstate(invalid="ignore"):
            log = np.log(y[:, 2:])
        gradient = x.T @ np.tile(log, 2) / 100
        before, weight = weight, weight - gradient
        yield {
            MATMUL: ([x, before], [y]),
            SPLIT: ([y], [y[:, :2].copy(), y[:, 2:].copy()]),
            LOG: ([y[:, 2:].copy()], [log]),
            BACKWARD: ([x, log], [gradient]),
            UPDATE: ([weight, gradient * 2, gradient], [weight]),
            "x": ([], [x]),
            "fc.weight": ([], [weight]),
            "moments.fc.weight": ([], [gradient * 2]),
        }


def file_name(op, io, slot, time, version="2.2", layout="DefaultFormat", dtype="Float32"):
    leaf = op.rpartition("/")[2]
    kind = leaf.partition("-op")[0] if "/" in op else "Parameter"
    name = leaf if version == "2.2" else op.replace("/", "_").replace(".", "_")
    return f"{kind}.{name}.0.0.{TIME + time}.{io}.{slot}.{layout}{'.' + dtype if version == '2.4' else ''}.npy"


def dump(folder, steps=3, *, version="2.2", bad_step=None, rank=0, io=("input", "output"), only=None, graph=True):
    root = folder / f"rank_{rank}"
    if graph:
        write(root / "graphs/ms_output_trace_code_graph_0.pb", GRAPH)
        lines = ["NodeExecutionOrder-FullNameWithScope", *ORDER]
        write(root / "execution_order/ms_execution_order_graph_0.csv", "\n".join(lines) + "\n")
    for step, ops in enumerate(run(steps, bad_step)):
        # With an execution order, the clock must not count.
        for time, (op, tensors) in enumerate(reversed(ops.items()) if graph else ops.items()):
            for direction, arrays in zip(("input", "output"), tensors, strict=True):
                for slot, array in enumerate(arrays if direction in io and op in (only or ops) else ()):
                    name = file_name(op, direction, slot, 1000 * step + time, version)
                    write(root / f"Net/0/{step}" / name, array)
    return folder


@pytest.fixture
def source(tmp_path):
    return tmp_path / "dump"


@pytest.mark.parametrize("version", ["2.2", "2.3", "2.4"])
def test_names_order_edges_and_values_of_each_generation(source, path, version):
    before = contents_of(dump(source, 12, version=version))
    trace, causes, notes = imported(path, source)
    assert (trace.steps, causes, notes, contents_of(source)) == (list(range(12)), {}, [], before)
    ops = ops_of(trace, 10)
    assert list(ops) == ["x", MATMUL, SPLIT, LOG, BACKWARD, "fc.weight.grad", UPDATE]
    assert [ops[name].inputs for name in (MATMUL, LOG, UPDATE)] == [
        ("x", "fc.weight"),
        (f"{SPLIT}:1",),
        ("fc.weight", "moments.fc.weight", BACKWARD),
    ]
    assert [ops[name].phase for name in (LOG, BACKWARD, UPDATE)] == ["forward", "backward", "optimizer"]
    assert (ops[LOG].source, ops[LOG].scope, ops[LOG].task) == ("train.py:12", "Default/net-Net", None)
    kinds = [trace.tensor(name, 0).kind for name in ("x", "fc.weight", "moments.fc.weight", "fc.weight.grad")]
    assert kinds == ["input", "parameter", "state", "gradient"]
    for step, expected in enumerate(run(12)):
        for name, (_, outputs) in expected.items():
            for slot, array in enumerate(outputs):
                assert same(trace.tensor(f"{name}:{slot}", step).values(), array)
        assert same(trace.tensor("fc.weight.grad", step).values(), expected[BACKWARD][1][0])
    assert same(trace.tensor("fc.weight", "initial").values(), next(run(1))[MATMUL][0][1])
    assert (trace.step(1).begin_ns, trace.step(1).end_ns) == (1000 * (TIME + 1000), 1000 * (TIME + 1007))


@pytest.mark.parametrize(
    ("options", "origin"),
    [({}, LOG), ({"graph": False}, "Log-op3"), ({"io": ["input"]}, LOG), ({"io": ["output"]}, LOG)],
    ids=["whole", "no graph", "inputs alone", "outputs alone"],
)
def test_check_why_diff_and_debug_work_on_it(tmp_path, source, path, options, origin):
    trace, _, _ = imported(path, dump(source, 4, bad_step=2, **options))
    assert [(hit.step, hit.tensor) for hit in trace.check().hits] == [(2, origin)]
    chain = trace.why(BACKWARD if options.get("graph", True) else "MatMul-op4").chain
    assert (len(chain), chain[-1].tensor) == (2, origin)
    healthy, _, _ = imported(tmp_path / "healthy", dump(tmp_path / "other", 4, **options))
    report = steptape.diff(healthy, trace)
    assert (report.first.step, report.cause) == (2, "input")
    lacks_an_output = options.get("io") == ["input"]  # The last op's, which nothing reads.
    session = steptape_command(
        "debug", path, "-e", "watch nan", "-e", "continue", "--batch", status=3 * lacks_an_output
    )
    assert origin in session.stdout


def test_an_op_that_was_not_dumped_is_not_taken_for_clean(source, path):
    trace, _, _ = imported(path, dump(source, bad_step=1, io=["output"], only=[BACKWARD]))
    assert list(ops_of(trace, 0)) == [MATMUL, SPLIT, LOG, BACKWARD, "fc.weight.grad", UPDATE]
    (unchecked,) = steptape_json("check", path, "--watch", f"nan on {LOG}", status=3)["not_recorded"]
    assert "the dump does not have it" in unchecked["reason"]
    assert f"may come from its input {LOG}" in trace.why().message


def test_a_dump_that_was_killed_in_its_last_step(tmp_path, source, path):
    whole, _, _ = imported(tmp_path / "whole", dump(source))
    for file in (source / "rank_0/Net/0/2").iterdir():
        if file.name.startswith(("Parameter.fc.weight", "ApplyMomentum")):
            file.unlink()
    (source / "rank_0/Net/0/3").mkdir()
    trace, _, (note,) = imported(path, source)
    assert note.endswith("Net/0/3 is empty, and so is no step.")
    steptape_command("check", path, "--watch", "nan on fc.weight", status=3)
    assert steptape.diff(whole, trace).equal is None


def test_a_dump_of_later_iterations_equals_the_whole(tmp_path, source, path):
    whole, _, _ = imported(tmp_path / "whole", dump(source))
    assert steptape.diff(whole, imported(path, source / "rank_0/Net/0/2")[0]).equal


def test_notes_on_a_rank_that_is_behind_and_on_keeping_nothing(source, path):
    _, _, notes = imported(path, dump(dump(source, 3), 2, rank=1), "--keep", "fc.wieght", "--keep-steps", "7")
    assert notes == [
        "Rank 1 lacks what others have of step 2.",
        "No values are kept, because no step is among 7.",
        "--keep 'fc.wieght' matches nothing. Did you mean fc.weight, fc.weight.grad or moments.fc.weight?",
    ]


def test_an_input_that_differs_from_its_source_is_kept(source, path):
    dump(source, 1)
    (file,) = source.rglob("Log*input.0*")
    write(file, np.float32([7, 8, 9, 10]))
    trace, _, _ = imported(path, source)
    ops = ops_of(trace, 0)
    assert (ops[LOG].inputs, ops[f"{LOG}/input-0"].inputs) == ((f"{LOG}/input-0",), (f"{SPLIT}:1",))
    assert trace.tensor(f"{LOG}/input-0", 0).values().tolist() == [7, 8, 9, 10]


def test_an_op_whose_files_have_another_number_than_its_graph(source, path):
    for file in dump(source, 1, version="2.4").rglob("Log*"):
        file.rename(file.with_name(file.name.replace("-op3", "-op0")))
    trace, _, _ = imported(path, source)
    assert (trace.tensor(LOG, 0).has_values, len(trace.step(0).ops)) == (True, 7)


def test_renumbered_ops_are_not_paired_by_guess(source, path):
    write(source / "rank_0/execution_order/ms_execution_order_graph_0.csv", "A/Mul-op5\nA/Mul-op9\nA/Add-op3\n")
    for time, op in enumerate(["A/Mul-op1", "A/Add-op1", "A/Add-op1"]):
        write(source / "rank_0/Net/0/0" / file_name(op, "output", 0, time, "2.4"), np.float32([time]))
    trace, _, _ = imported(path, source)
    assert [trace.tensor(name, 0).has_values for name in ("A/Mul-op5", "A/Mul-op9", "A_Mul-op1")] == [
        False,
        False,
        True,
    ]
    assert [trace.tensor("A/Add-op3", 0, call=call).values()[0] for call in range(2)] == [1, 2]


def test_an_input_that_its_op_overwrote_is_not_taken_for_the_producers_output(source, path):
    nodes = [("A/Exp-op1", "Exp", ["x"], [(1,)]), ("A/InplaceAdd-op2", "InplaceAdd", ["1", "x"], [(1,)])]
    write(source / "rank_0/graphs/ms_output_trace_code_graph_0.pb", graph_file(nodes, {"x": (1,)}))
    for op, slot, value in (("A/Exp-op1", 0, 1), ("A/InplaceAdd-op2", 0, np.nan), ("A/InplaceAdd-op2", 1, 1)):
        write(source / "rank_0/Net/0/0" / file_name(op, "input", slot, int(op[-1])), np.float32([value]))
    assert not imported(path, source)[0].tensor("A/Exp-op1", 0).has_summary


def test_a_cut_execution_order_is_left_out(source, path):
    file = dump(source) / "rank_0/execution_order/ms_execution_order_graph_0.csv"
    write(file, file.read_text().partition("Log-op3")[0])
    trace, causes, _ = imported(path, source, status=1)
    assert causes == {file.name: "it is cut short, so ops go by the times of their files"}
    assert set(ORDER) <= set(ops_of(trace, 1))


def test_repeats_constants_long_names_and_bfloat16(source, path):
    folder = source / "rank_0/Net/0"
    for call in range(3):
        write(folder / "5" / file_name(LOG, "output", 0, call), np.float32([call]))
    long_name = "Default/" + "deep-Cell/" * 30 + "Add-op9"
    write(folder / "5/8675309.npy", np.float32([4]))
    write(folder / "5/mapping.csv", f"\ufeff8675309.npy,{file_name(long_name, 'output', 0, 9, '2.3')}\r\n")
    write(source / "rank_0/execution_order/ms_execution_order_graph_0.csv", f'"{long_name}"\r\n'.encode("utf-8-sig"))
    halves = np.float32([1.5, -3e38]).astype(BFLOAT16)
    write(folder / "5" / file_name("w", "output", 0, 9, "2.4", dtype="BFloat16"), halves.astype(np.float32))
    write(folder / "constants" / file_name("data-1", "output", 0, 0), np.int64(6))
    write(folder / "5/Log.Log-op3.json", "{}")
    trace, causes, _ = imported(path, source)
    assert (trace.steps, causes) == ([5], {})
    assert [trace.tensor("Log-op3", 5, call=call).values()[0] for call in range(3)] == [0, 1, 2]
    assert (trace.tensor(long_name, 5).values()[0], trace.tensor("data-1", 5).values()) == (4, 6)
    assert same(trace.tensor("w", 5).values(), halves)


def test_ranks_graphs_and_any_level_of_the_tree(tmp_path, source, path):
    for rank in (0, 1, 10):
        dump(source, rank=rank, bad_step=1 if rank == 10 else None)
    write(source / "rank_0/Net/2/1" / file_name("Default/Argmax-op6", "output", 0, 2000), np.int32([1]))
    trace, _, _ = imported(path, source)
    assert trace.ranks == [0, 1, 10]
    assert [(op.name, op.graph) for op in trace.step(1).ops[-2:]] == [(UPDATE, "0"), ("Argmax-op6", "2")]
    first = trace.diff_ranks().first
    assert (first.rank, first.step) == (10, 1)
    for number, (level, steps) in enumerate([("", 3), ("Net", 3), ("Net/0", 3), ("Net/0/2", 1)]):
        part, _, _ = imported(tmp_path / f"part{number}", source / "rank_10" / level)
        assert (part.ranks, len(part.steps), part.tensor(LOG, 2).has_values) == ([10], steps, True)


def test_dataset_graphs_are_no_steps(source, path):
    net = source / "rank_0/Net"
    write(net / "0/0" / file_name("Default/InitDataSetQueue-op0", "output", 0, 0), np.float32([0]))
    for slot in range(2):
        write(net / "1/1" / file_name("Default/GetNext-op1", "output", slot, 1), np.float32([slot]))
    write(net / "2/1" / file_name(LOG, "input", 0, 2), np.float32([1]))
    write(net / "2/1" / file_name(LOG, "output", 0, 2), np.float32([0]))
    trace, _, notes = imported(path, source)
    assert (trace.steps, notes) == ([1], ["Iteration 0 only fetched data, and is no step."])
    assert [(op.name, op.kind, op.graph, op.inputs) for op in trace.step(1).ops] == [
        ("GetNext-op1:0", "input", "2", ()),
        ("GetNext-op1:1", "input", "2", ()),
        ("Log-op3", "output", "2", ("GetNext-op1:1",)),
    ]


def test_the_layout_of_version_1_2(source, path):
    folder = source / "lenet/device_3/iteration_2"
    write(folder / "Default--net--ReLU-op12_output_0_shape_2_1_kNumberTypeFloat16_NCHW.bin", b"\x00\x3c\x00\x40")
    write(folder / "Default--net--Conv2D-op9_output_0_shape_0_Int32_DefaultFormat.bin", b"\x07\0\0\0")
    write(folder / "fc_1.bias_output_0_shape_1_Bool_DefaultFormat.bin", b"\1")
    trace, _, _ = imported(path, source)
    assert (trace.ranks, trace.steps) == ([3], [2])
    assert [(op.name, op.op_type) for op in trace.step(2).ops] == [
        ("Default/net/Conv2D-op9", "Conv2D"),
        ("Default/net/ReLU-op12", "ReLU"),
    ]
    assert same(trace.tensor("Default/net/ReLU-op12", 2).values(), np.float16([[1], [2]]))
    assert same(trace.tensor("Default/net/Conv2D-op9", 2).values(), np.array(7, np.int32))
    assert trace.tensor("fc_1.bias", 2).kind == "parameter"


def test_bad_files_are_named_and_the_rest_is_imported(source, path):
    folder = dump(source) / "rank_0/Net/0/1"
    (cut,), (empty,) = folder.glob("Log*output*"), folder.glob("Split*output.0*")
    write(cut, cut.read_bytes()[:-3])
    write(empty, b"")
    write(folder / "notes.txt", "x")
    write(folder / "123.npy", np.float32([1]))
    os.mkfifo(folder / file_name("Default/Pipe-op0", "output", 0, 0))
    write(source / "rank_0/.dump_metadata/config.json", "{")
    write(source / "lenet.ckpt", b"")
    trace, causes, _ = imported(path, source, status=1)
    assert causes == {
        cut.name: "it is cut short: float32 [2, 2] takes 16 bytes, and there are 13",
        empty.name: "it is empty",
        "notes.txt": "its name is not that of a dump's file",
        "123.npy": "mapping.csv does not have its full name",
        file_name("Default/Pipe-op0", "output", 0, 0): "it is not a regular file",
        "config.json": "it is cut short, or is no JSON object",
        "lenet.ckpt": "it is no part of the dump. Import it on its own",
    }
    with pytest.raises(steptape.NotRecorded, match="its file is damaged: it is empty"):
        trace.tensor(SPLIT, 1).values()
    assert same(trace.tensor(f"{BACKWARD}/input-1", 1).values(), list(run(2))[1][LOG][1][0])
    assert trace.tensor(MATMUL, 1).has_values


def test_a_cut_graph_costs_only_what_it_adds(source, path):
    write(dump(source) / "rank_0/graphs/ms_output_trace_code_graph_0.pb", GRAPH[:-9])
    trace, causes, _ = imported(path, source, status=1)
    assert list(causes.values()) == ["it is cut short, or is no MindSpore graph file"]
    assert ops_of(trace, 1)[LOG].inputs == (f"{SPLIT}:1",)


def test_keeping_less(tmp_path, source, path):
    trace, _, _ = imported(path, dump(source), "--keep", "parameters", "--keep-steps", "2")
    assert [tensor.name for step in trace.steps for tensor in trace.tensors(step) if tensor.has_values] == ["fc.weight"]
    bare, _, _ = imported(tmp_path / "bare", source, "--no-values")
    assert (bare.tensor(LOG, 0).has_summary, bare.tensor(LOG, 0).has_values) == (True, False)


def test_refusals_leave_nothing_behind(tmp_path, source):
    dump(source / "a")
    dump(source / "b")
    write(tmp_path / "taken/file", "")
    (tmp_path / "empty").mkdir()
    before = sorted(tmp_path.rglob("*"))
    for arguments, cause in [
        ([source, "-o", tmp_path / "run"], "there are 2 dumps here"),
        ([source / "a", "-o", source / "a/run"], "lies inside the source"),
        ([source / "a", "-o", tmp_path / "taken"], "exists. Name a new or empty directory"),
        ([source / "c", "-o", tmp_path / "run"], "No such file"),
        ([tmp_path / "empty", "-o", tmp_path / "run"], "has no tensor that can be read"),
        ([source / "a", "-o", tmp_path / "run", "--keep-steps", "x"], "keep_steps"),
    ]:
        assert cause in steptape_command("import", *arguments, status=2).stderr
    assert sorted(tmp_path.rglob("*")) == before
