import hashlib
import json

import pytest

from steptape import InvalidArgument
from steptape.mxnet import Graph, Node, read_symbol
from steptape.mxnet._symbols import read_listing


@pytest.mark.parametrize("name", ["mxnet/save_000800.json", "mxnet/test-symbol.json"])
def test_real_symbols(outside_data, name):
    expected = json.loads((outside_data / "foreign/expected.json").read_text())[name]
    text = (outside_data / "foreign" / name).read_bytes()
    assert (len(text), hashlib.sha256(text).hexdigest()) == (expected["bytes"], expected["sha256"])
    graph = read_symbol(text)
    assert len(graph.nodes) == expected["nodes"]
    assert graph.arg_nodes == expected["arg_nodes"]
    assert graph.heads == [tuple(head[:2]) for head in expected["heads"]]
    assert [[node.op, node.name] for node in graph.ops] == expected["ops"]
    assert graph.ops[0].attrs["num_hidden"] == "128"


def symbol(version=(0,), **fields):
    nodes = [
        {"op": "null", "name": "x", "inputs": []},
        {"op": "SliceChannel", "name": "cut", "inputs": [[0, 0, *version]]} | fields,
        {"op": "elemwise_add", "name": "sum", "inputs": [[1, 1, *version], [1, 0, *version]], "control_deps": [0]},
    ]
    return json.dumps({"nodes": nodes, "arg_nodes": [0], "heads": [[2, 0, *version], [1, 1, *version]]})


@pytest.mark.parametrize(
    "text",
    [
        symbol(attrs={"num_outputs": "2", "group": "a"}),
        symbol(version=(), param={"num_outputs": "2"}, attr={"group": "a"}, backward_source_id=-1),
    ],
    ids=["new", "old"],
)
def test_both_formats(text):
    nodes = [
        Node("null", "x"),
        Node("SliceChannel", "cut", [(0, 0)], {"num_outputs": "2", "group": "a"}),
        Node("elemwise_add", "sum", [(1, 1), (1, 0)], control_deps=[0]),
    ]
    assert read_symbol(text) == Graph(nodes, heads=[(2, 0), (1, 1)])


@pytest.mark.parametrize(
    "text",
    [
        symbol()[:-9],
        b"\xff\xfe\xfd",
        "[]",
        '{"nodes": []}',
        symbol(inputs=[[1, 0]]),
        symbol(inputs=[[-1, 0]]),
        symbol(inputs=[["0", 0]]),
        symbol(inputs=[[0]]),
        symbol(attrs=[]),
    ],
)
def test_what_is_no_symbol_is_refused(text):
    with pytest.raises(InvalidArgument, match="this is no MXNet symbol"):
        read_symbol(text)


def test_a_listing_with_names_that_repeat():
    graph = read_listing(
        "Symbol Outputs:\n\toutput[0]=sum_grad(0)\n\toutput[1]=sum_grad(0)\n"
        "Variable:x\n"
        "--------------------\nOp:add_n, Name=sum_grad\nInputs:\n\targ[0]=x(0) version=0\nAttrs:\n\tnum_args=1\n"
        "--------------------\nOp:add_n, Name=sum_grad\nInputs:\n\targ[0]=sum_grad(0)\nControl deps:\n\tcdep[0]=x\n"
        "--------------------\nOp:add_n, Name=sum_grad\nInputs:\n\targ[0]=x(0) version=0\n"
        "Total 0 MB allocated\n"
    )
    assert graph.ops == [
        Node("add_n", "sum_grad", [(0, 0)], {"num_args": "1"}),
        Node("add_n", "sum_grad", [(1, 0)], control_deps=[0]),
        Node("add_n", "sum_grad", [(0, 0)]),
    ]
    assert graph.heads == [(2, 0), (3, 0)]
