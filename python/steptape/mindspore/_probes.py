"""Gets cell outputs and gradients out of a compiled graph, by hooks that add summary operators to it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mindspore as ms
from mindspore import ops

from ._network import Network

_TAG_PREFIX = "steptape-probe/"

Path = tuple[int, ...]  # Where a tensor lies in nested tuples.


class Probes:
    def __init__(self) -> None:
        # The compiler infers types along the flow of data, so the order in which it asks for tags is one of execution.
        self._tags: dict[str, tuple[int, Path]] = {}
        self._cells: list[Any] = []
        self._handles: list[Any] = []

    def attach(self, network: Network) -> None:
        def tag_of(index: int, path: Path, rank: int) -> str:
            tag = f"{_TAG_PREFIX}{id(self)}/{index}/{'.'.join(map(str, path))}"
            name = f"{tag}[:Tensor]" if rank else f"{tag}[:Scalar]"
            self._tags.pop(name, None)
            self._tags[name] = (index, path)
            return tag

        self._cells = [named.cell for named in network.cells.values()]
        # Gradients pass through these. A hook on the optimizer itself would make the graph cyclic.
        self._cells += [wrapper.grad_reducer for wrapper in network.training_cells]
        while_compiling = ops.constexpr(tag_of, reuse_result=False)
        for index, cell in enumerate(self._cells):
            self._handles.append(cell.register_forward_hook(_hook(index, while_compiling)))

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def owns(self, tag: str) -> bool:
        return tag in self._tags

    def outputs(self, summaries: Mapping[str, Any]) -> Iterator[tuple[Any, list[Any]]]:
        """Each cell that has run, with its tensors."""
        found: dict[int, dict[Path, Any]] = {}
        for tag, (index, path) in self._tags.items():
            if tag in summaries:
                found.setdefault(index, {})[path] = summaries[tag]
        for index, tensors in found.items():
            yield self._cells[index], [tensors[path] for path in sorted(tensors)]


def _hook(index: int, tag_of: Callable[[int, Path, int], str]) -> Callable[[Any, Any, Any], None]:
    """These functions are compiled, so they keep to the syntax of graph mode."""
    tensor_summary, scalar_summary = ops.TensorSummary(), ops.ScalarSummary()

    def report(path: Path, value: Any) -> None:
        if isinstance(value, ms.Tensor):
            summary = tensor_summary if value.ndim else scalar_summary
            summary(tag_of(index, path, value.ndim), value)
        elif isinstance(value, (tuple, list)):
            for position in range(len(value)):
                report(path + (position,), value[position])  # noqa: RUF005

    def hook(cell: Any, inputs: Any, output: Any) -> None:
        report((), output)

    return hook
