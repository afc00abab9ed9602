"""One recorded tensor."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy.typing as npt

from .. import _arrays, _native
from .._placement import Placement
from .._records import Change, Meaning, Place, Summary, place_of
from . import slices as _slices

if TYPE_CHECKING:
    from .trace import Trace


class Tensor:
    """One tensor in one step. What the trace does not have raises NotRecorded."""

    def __init__(self, native: _native.Tensor, trace: "Trace | None" = None) -> None:
        self._native = native
        self._trace = trace

    @cached_property
    def place(self) -> Place:
        return place_of(self._native.place())

    @property
    def name(self) -> str:
        return self.place.tensor

    @property
    def kind(self) -> str:
        """One of output, parameter, gradient, input, state, logged and before."""
        return self._native.kind()

    @property
    def meaning(self) -> Meaning:
        return Meaning(**self._native.meaning())

    @property
    def strides(self) -> tuple[int, ...] | None:
        """In elements, as it lay in memory. None if that was row-major. Its values are row-major either way."""
        return tuple(self._native.strides()) or None

    @property
    def dtype(self) -> str:
        return self._native.layout()[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._native.layout()[1])

    @cached_property
    def placement(self) -> Placement | None:
        """How it is spread over ranks. None if it belongs to its rank alone."""
        return Placement.parse(text) if (text := self._native.placement()) else None

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """Its shape, unless it is one rank's slice of a larger tensor."""
        return tuple(self._native.whole_shape())

    @cached_property
    def summary(self) -> Summary:
        return Summary(*self._native.summary())

    @property
    def change(self) -> Change | None:
        """None unless this is a finite parameter. It is estimated if no copy fitted the recorder's `shadow` memory."""
        change = self._native.change()
        return None if change is None else Change(*change)

    @property
    def has_summary(self) -> bool:
        return self._native.has_summary()

    @property
    def has_values(self) -> bool:
        """In a trace that was opened with `recompute`, asking this recomputes them."""
        return self._native.has_values()

    def values(self, *, recompute: bool = False) -> npt.NDArray[Any]:
        """The recorded bits, in a new array. bfloat16, fp8 and fp4 have the dtypes of ml_dtypes.

        Packed fp4 is unpacked, into a last dimension of 2.

        With `recompute`, here or in `open`, its step is executed if they were not kept.
        """
        if recompute and self._trace and not self._trace._recomputes and not self._native.is_kept():
            place = self.place
            trace = self._trace._recomputing(place.attempt)
            return trace.tensor(place.tensor, place.step, call=place.call, rank=place.rank).values()
        if self.dtype == _arrays.PACKED_FLOAT4:
            return _arrays.unpacked_float4(self._native.read_bytes().reshape(self.shape))
        return self._native.read_bytes().view(_arrays.numpy_dtype(self.dtype)).reshape(self.shape)

    def __getitem__(self, index: Any) -> Any:
        """The same as `values()[index]`. With integers and slices it reads only the blocks that hold them."""
        if not self.has_values or not _slices.is_basic(index) or self.dtype == _arrays.PACKED_FLOAT4:
            return self.values()[index]
        return _slices.read(self._native.read_block, self.shape, _arrays.numpy_dtype(self.dtype), index)

    def __repr__(self) -> str:
        layout = f"{self.dtype}{list(self.shape)}" if self.has_summary else "not recorded"
        return f"<steptape.Tensor {self.name!r} in step {self.place.step}: {layout}>"
