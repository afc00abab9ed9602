"""The plain ops that stand in for fused kernels give what the CPU's own kernels give."""

import pytest
import torch
from torch.nn import functional

from steptape.torch._rerun import ops
from steptape.torch._rerun.float64 import call_in_float64


def in_float64(name, /, **given):
    op = ops.find(f"aten::{name}.default")
    assert given.keys() <= {parameter.name for parameter in op.parameters}
    return call_in_float64(op, [given.get(parameter.name) for parameter in op.parameters])


@pytest.mark.parametrize(("kernel", "has_bias"), [("flash", False), ("efficient", True), ("cudnn", True)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_attention_kernels_of_a_gpu(kernel, has_bias, is_causal):
    torch.manual_seed(0)
    query, key, value, gradient = (torch.randn(2, 4, 5, 8, dtype=torch.float64) for _ in range(4))
    bias = torch.randn(2, 4, 5, 5, dtype=torch.float64) if has_bias and not is_causal else None
    leaves = [each.clone().requires_grad_() for each in (query, key, value)]
    expected = functional.scaled_dot_product_attention(*leaves, bias, is_causal=is_causal, scale=0.3)
    assert "FlashAttentionForCpu" in expected.grad_fn.name()
    given = {"query": query, "key": key, "value": value, "is_causal": is_causal, "scale": 0.3, "dropout_p": 0.0}
    given |= {"attn_bias": bias} if has_bias else {}
    name = f"_scaled_dot_product_{kernel}_attention"
    torch.testing.assert_close(in_float64(name, **given)[0], expected, rtol=0, atol=1e-13)
    given["grad_out_" if kernel == "efficient" else "grad_out"] = gradient
    for got, wanted in zip(
        in_float64(f"{name}_backward", **given), torch.autograd.grad(expected, leaves, gradient), strict=False
    ):
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-13)


def test_attention_with_dropout_is_refused():
    x = torch.ones(1, 1, 2, 4, dtype=torch.float64)
    with pytest.raises(RuntimeError, match="dropout mask"):
        in_float64("_scaled_dot_product_flash_attention", query=x, key=x, value=x, dropout_p=0.1)


@pytest.mark.parametrize("shapes", [((16, 8), (3, 8, 4)), ((8, 16), (16, 4)), ((3, 4, 8), (8, 16))])
def test_grouped_products(shapes):
    torch.manual_seed(0)
    a, b, ends = torch.randn(shapes[0]), torch.randn(shapes[1]), torch.tensor([4, 12, 16], dtype=torch.int32)
    (got,) = in_float64("_grouped_mm", self=a.double(), mat2=b.double(), offs=ends)
    torch.testing.assert_close(got.float(), torch._grouped_mm(a, b, ends))
