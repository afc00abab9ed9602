"""Launches that only a GPU's wrapper has. They are written here as Inductor's code generator writes them."""

from types import SimpleNamespace

import pytest

from steptape.torch._compiled.wrapper import Wrapper

START = """
def call(args):
    query, grad = args
    args.clear()
    with torch.cuda._DeviceGuard(0):
        torch.cuda.set_device(0)
        query = copy_if_misaligned(query)
        buf0 = empty_strided_cuda((4, 8), (8, 1), torch.float32)
        stream0 = get_raw_stream(0)
        pointwise.run(grad, buf0, 32, stream=stream0)
"""


def kernel(*pointers, mutated=()):
    signature = {**dict.fromkeys(pointers, "*fp32"), "xnumel": "i32", "XBLOCK": "constexpr"}
    return SimpleNamespace(triton_meta={"signature": signature}, mutated_arg_names=list(mutated))


def read(body, **kernels):
    lines = "".join(f"        {line.strip()}\n" for line in body.strip().splitlines())
    return Wrapper(START + lines, {"pointwise": kernel("in_ptr0", "out_ptr0"), **kernels})


def test_a_template_writes_outputs_that_it_does_not_declare():
    body = """
        buf1 = empty_strided_cuda((4, 8), (8, 1), torch.float32)
        workspace_0 = empty_strided_cuda((64, ), (1, ), torch.uint8)
        pointwise.run(buf0, buf1, 32, stream=stream0)
        buf2 = buf0; del buf0  # reuse
        buf3 = empty_strided_cuda((4, 8), (8, 1), torch.float32)
        flex.run(query, buf1, buf2, buf3, workspace_0, 1, 1, 1, stream=stream0)
        return (buf2, buf3, )
    """
    wrapper = read(body, flex=kernel("arg_Q", "arg_DO", "arg_DQ", "out_ptr0", "ws_ptr"))
    flex = wrapper.sites[-1]
    assert [content.name for _, content in flex.reads] == ["query", "buf1"]
    assert (wrapper.unknown, wrapper.results) == ([], flex.writes)


def test_a_kernel_in_place_reads_what_it_overwrites():
    body = """
        buf1 = buf0; del buf0  # reuse
        in_place.run(buf1, query, 32, stream=stream0)
        scatter.run(query, buf1, 32, stream=stream0)
        return (buf1, )
    """
    kernels = {"in_place": kernel("in_out_ptr0", "in_ptr0"), "scatter": kernel("in_ptr0", "out_ptr0")}
    first, in_place, scatter = read(body, **kernels).sites
    assert (in_place.reads[0][1], scatter.reads[1][1]) == (first.writes[0], in_place.writes[0])


@pytest.mark.parametrize(
    ("launch", "name"),
    [
        ("cutlass_0.cutlass_0(c_void_p(buf0.data_ptr()), c_void_p(stream0))", "cutlass_0.cutlass_0"),
        ("multi_kernel_0.run(buf0, query, stream=stream0)", "multi_kernel_0"),
    ],
)
def test_another_kind_of_launch_is_counted(launch, name):
    assert read(f"{launch}\nreturn (buf0, )", multi_kernel_0=object()).unknown == [name]
