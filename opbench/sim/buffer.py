"""The local buffer of one Ascend core: finite, aligned to 32 bytes, and NaN wherever nothing was written."""

from dataclasses import dataclass

import numpy as np

from opbench.arrays.formats import Array, Format
from opbench.errors import CaseError
from opbench.sim.arithmetic import Arithmetic
from opbench.sim.chips import BLOCK_BYTES, Chip


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Region:
    """Room for `rows` by `columns` elements of one operand."""

    name: str
    rows: int
    columns: int
    format: Format
    # Rows follow one another with no padding between them.
    packed: bool = False

    @property
    def bytes(self) -> int:
        if self.packed:
            return round_up(self.rows * self.columns * self.format.itemsize, BLOCK_BYTES)
        return self.rows * round_up(self.columns * self.format.itemsize, BLOCK_BYTES)


class LocalBuffer:
    """Tiles that run together on leading axes each see a buffer of their own, laid out alike."""

    def __init__(self, chip: Chip, arithmetic: Arithmetic, regions: list[Region], tmp_bytes: int, align: int) -> None:
        self._arithmetic = arithmetic
        self._regions = {region.name: region for region in regions}
        self._align = align
        self.used_bytes = 0
        for name, size in [
            *((region.name, region.bytes) for region in regions),
            ("the tmp buffer", tmp_bytes),
        ]:
            self.used_bytes += round_up(size, BLOCK_BYTES)
            if self.used_bytes > chip.buffer_bytes:
                raise CaseError(
                    f"local buffer overrun: {name} takes {size} bytes and would end at byte "
                    f"{self.used_bytes}, but {chip.name} has {chip.buffer_bytes}"
                )

    def _check(self, name: str, step: str, tile: Array) -> None:
        region = self._regions[name]
        rows, columns = tile.shape[-2:]
        if rows > region.rows or columns > region.columns:
            raise CaseError(
                f"local buffer overrun: {step} of {name} moves {rows}x{columns} elements, "
                f"but its region holds {region.rows}x{region.columns}"
            )

    def copy_in(self, name: str, source: Array) -> Array:
        """Load [..., rows, columns], with each row padded to 32 bytes with NaN."""
        self._check(name, "copy in", source)
        values = self._arithmetic.load(source)
        columns = source.shape[-1]
        if self._regions[name].packed or columns % self._align == 0:
            return values
        padded = np.full((*source.shape[:-1], round_up(columns, self._align)), np.nan, np.float32)
        padded[..., :columns] = values
        return padded

    def copy_out(self, name: str, values: Array, columns: int) -> Array:
        """The first `columns` of [..., rows, padded columns], cast to the operand's dtype."""
        valid = values[..., :columns]
        self._check(name, "copy out", valid)
        return self._arithmetic.store(valid, self._regions[name].format)
