"""Some outputs of one run, and the ways to lay them over those of the other."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .pair import Take
from .results import Results
from .returned import Output

Arrange = Callable[[list[torch.Tensor]], torch.Tensor]


class Group(NamedTuple):
    places: list[int]  # Among all of the run's outputs.
    outputs: list[Output]

    @property
    def wide(self) -> list[torch.Tensor]:
        return [output.wide for output in self.outputs]

    @property
    def name(self) -> str:
        names = [*dict.fromkeys(output.name for output in self.outputs)]
        return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")

    @property
    def numel(self) -> int:
        return sum(tensor.numel() for tensor in self.wide)

    @property
    def shapes(self) -> list[torch.Size]:
        return [tensor.squeeze().shape for tensor in self.wide]

    @property
    def is_of_scalars(self) -> bool:
        return not any(tensor.dim() for tensor in self.wide)

    def describe(self) -> str:
        return f"{self.name} with shape {[*self.wide[0].shape]}"

    def take(self, arrange: Arrange) -> Take:
        def take(results: Results, in_float64: bool) -> torch.Tensor:
            outputs = (results.returned.outputs[place] for place in self.places)
            return arrange([output.wide if in_float64 else output.native for output in outputs])

        return take


class Arrangement(NamedTuple):
    """Makes two tensors of one shape from two groups."""

    a: Arrange
    b: Arrange
    note: str = ""  # On what it leaves out.
    doubt: str = ""  # Why the groups may differ even if those tensors agree.
    blamed: tuple[int | None, int | None] = None, None  # In each group, the first output with a row that is wrong.


def flat(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0].flatten() if len(tensors) == 1 else torch.cat([tensor.flatten() for tensor in tensors])
