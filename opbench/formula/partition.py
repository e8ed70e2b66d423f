"""Cutting an operator's tensors into blocks that its formula can evaluate independently."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opbench.arrays import blocks
from opbench.arrays.formats import Array, Shape

Index = tuple[slice, ...]


@dataclass(frozen=True)
class Partition:
    """Tensors in `views` are reshaped to it and cut along the first axis. The others are passed whole."""

    shapes: Mapping[str, Shape]
    views: Mapping[str, Shape]
    # The attributes that go with the views.
    attributes: Mapping[str, Any]
    # A second independent axis of the views, cut when one index of the first is too large for a block.
    inner_axis: int | None = None
    # The views are [outer, inner, n] of tensors that lie in memory as [outer, n, inner].
    swapped: bool = False

    @staticmethod
    def along(axis: int, shapes: Mapping[str, Shape], names: tuple[str, ...]) -> "Partition":
        """For an operator along one `axis`: blocks in which that axis is the last."""
        shape = shapes[names[0]]
        axis %= len(shape)
        view = (math.prod(shape[:axis]), math.prod(shape[axis + 1 :]), shape[axis])
        return Partition(shapes, dict.fromkeys(names, view), {"axis": -1}, inner_axis=1, swapped=True)

    def view(self, name: str, tensor: Array) -> Array:
        if name not in self.views:
            return tensor
        if self.swapped:
            outer, inner, length = self.views[name]
            return tensor.reshape(outer, length, inner).swapaxes(1, 2)
        return tensor.reshape(self.views[name])

    def block(self, name: str, tensor: Array, index: Index) -> Array:
        return self.view(name, tensor)[index] if name in self.views else tensor

    def view_shape(self, name: str) -> Shape:
        return self.views.get(name, self.shapes[name])

    def indices(self) -> list[Index]:
        if not self.views:
            return [()]
        widest = max(self.views.values(), key=math.prod)
        per_row = math.prod(widest[1:])
        if self.inner_axis is None or per_row <= blocks.BLOCK_ELEMENTS:
            return [(span,) for span in blocks.spans(widest[0], blocks.BLOCK_ELEMENTS // per_row)]
        inner = widest[self.inner_axis]
        between = [slice(0, None)] * (self.inner_axis - 1)
        strips = blocks.spans(inner, blocks.BLOCK_ELEMENTS * inner // per_row)
        return [(row, *between, strip) for row in blocks.spans(widest[0], 1) for strip in strips]

    def tail(self, name: str, source: str, index: Index, values: Any) -> tuple[Index, Any] | None:
        """The part of a block of `source` that lies in its last elements, the tensor `name`, and where."""
        outer, inner, _ = self.views[source]
        (size,) = self.shapes[name]
        strip = index[1] if len(index) > 1 else slice(0, inner)
        first = max(strip.start, inner - size)
        if index[0].stop < outer or (size <= inner and strip.stop <= first):
            return None
        if size > inner:
            return (slice(0, size),), values[-1, 0]
        return (slice(first - inner + size, strip.stop - inner + size),), values[-1, first - strip.start :, -1]

    def place(self, name: str, index: Index, block_shape: Shape, local: int) -> int:
        """The flat place in a tensor's view of a flat place in one of its blocks."""
        view = self.view_shape(name)
        place, stride = 0, 1
        for axis in reversed(range(len(view))):
            local, offset = divmod(local, block_shape[axis])
            place += (offset + (index[axis].start if axis < len(index) else 0)) * stride
            stride *= view[axis]
        return place

    def unravel(self, name: str, place: int) -> tuple[int, ...]:
        """The index in the tensor itself of a flat place in its view."""
        if self.swapped and name in self.views:
            _, inner, length = self.views[name]
            line, step = divmod(place, length)
            place = (line // inner * length + step) * inner + line % inner
        return tuple(int(each) for each in np.unravel_index(place, self.shapes[name]))
