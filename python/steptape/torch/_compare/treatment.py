"""What the execution in float64 makes of one input."""

from dataclasses import dataclass

import torch

from .._rerun.float64 import widen
from .run import Input


@dataclass
class Treatment:
    rounded_to: torch.dtype | None = None  # The other run has it in this narrower dtype.
    twin: Input | None = None  # The other run's, which was computed in another way and stands in for it.
    is_rearranged: bool = False  # The other run lacks this very tensor, though it may have its numbers.
    is_paired: bool = True  # Whether the other run has its numbers.

    def apply(self, native: torch.Tensor) -> torch.Tensor:
        if self.twin:
            return widen(self.twin.read().reshape(native.shape).to(native.device))
        return widen(native.to(self.rounded_to) if self.rounded_to else native)
