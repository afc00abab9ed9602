"""Plain ops that stand in for the fused kernels that PyTorch lacks in float64.

Each takes the kernel's arguments by name, and gives its leading results.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

Arguments = Mapping[str, Any]
Results = Sequence[torch.Tensor | None]


def _gradients(function: Callable[..., Results], inputs: Results, given: Results) -> Results:
    """Of `function`, for the gradients `given` of its results. Any of these may be None."""
    with torch.enable_grad():
        leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in inputs]
        pairs = [(y, g) for y, g in zip(function(*leaves), given, strict=True) if y is not None and g is not None]
        total = sum(((y * g.reshape(y.shape)).sum() for y, g in pairs), torch.zeros(()))
        found = iter(torch.autograd.grad(total, [x for x in leaves if x is not None], materialize_grads=True))
    return [None if leaf is None else next(found) for leaf in leaves]


def _attend(named: Arguments, query: Any, key: Any, value: Any, bias: Any) -> Results:
    if named.get("dropout_p"):
        raise RuntimeError("its dropout mask is not recorded")
    if named.get("is_causal"):
        hidden = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).triu(1)
        bias = torch.where(hidden, -torch.inf, query.new_zeros(()) if bias is None else bias)
    with sdpa_kernel(SDPBackend.MATH):
        return [scaled_dot_product_attention(query, key, value, bias, scale=named.get("scale"), enable_gqa=True)]


def _attention_inputs(named: Arguments) -> Results:
    return [named["query"], named["key"], named["value"], named.get("attn_bias")]


def _attention(named: Arguments) -> Results:
    return _attend(named, *_attention_inputs(named))


def _attention_backward(named: Arguments) -> Results:
    given = [next(iter(named.values()))]
    gradients = _gradients(lambda *inputs: _attend(named, *inputs), _attention_inputs(named), given)
    return gradients if "grad_input_mask" in named else gradients[:3]


def _run_lstm(named: Arguments, x: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any, h: Any, c: Any) -> Results:
    biases = (b_ih, b_hh) if named["has_biases"] else ()
    states = []
    for row in x.flip(0) if named["reverse"] else x:
        h, c = torch.lstm_cell(row, [h, c], w_ih, w_hh, *biases)
        states.append(h)
    return [torch.stack(states[::-1] if named["reverse"] else states), h, c]


def _lstm(named: Arguments) -> Results:
    return _run_lstm(named, *[*named.values()][:7])


def _lstm_backward(named: Arguments) -> Results:
    given = [named["grad_output"], named["grad_hy"], named["grad_cy"]]
    return _gradients(lambda *inputs: _run_lstm(named, *inputs), [*named.values()][:7], given)


def _grouped_product(named: Arguments) -> Results:
    """`offs` has the end of each group, along the dimension that the groups of a 2-D operand share."""
    a, b = named["self"], named["mat2"]
    if named.get("bias") is not None:
        raise RuntimeError("it has a bias")
    if named.get("offs") is None:
        return [a @ b]
    groups = [slice(*ends) for ends in itertools.pairwise([0, *named["offs"].tolist()])]
    if a.dim() == b.dim():
        return [torch.stack([a[:, group] @ b[group] for group in groups])]
    product = a.new_zeros(a.shape[-2], b.shape[-1])
    for number, group in enumerate(groups):
        if a.dim() == 2:
            product[group] = a[group] @ b[number]
        else:
            product[:, group] = a[number] @ b[:, group]
    return [product]


_ATTENTION_KERNELS = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]
SUBSTITUTES: dict[str, Callable[[Arguments], Results]] = {
    **dict.fromkeys(_ATTENTION_KERNELS, _attention),
    **{f"{kernel}_backward": _attention_backward for kernel in _ATTENTION_KERNELS},
    "mkldnn_rnn_layer": _lstm,
    "mkldnn_rnn_layer_backward": _lstm_backward,
    "_grouped_mm": _grouped_product,
}
