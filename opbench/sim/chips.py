"""Chip profiles, and the settings of one simulated run."""

from dataclasses import dataclass

BLOCK_BYTES = 32


@dataclass(frozen=True)
class Chip:
    name: str
    buffer_bytes: int
    cores: int
    has_bfloat16: bool = True
    # The chip has no mode in which overflow gives Inf.
    always_saturates: bool = False
    # Kernels keep values in vector registers: lane accumulators, and copies that keep the sign of zero.
    register_based: bool = False


ASCEND_910B = Chip("ascend910b", 196_352, 48)
ASCEND_310P = Chip("ascend310p", 262_144, 8, has_bfloat16=False, always_saturates=True)
ASCEND_950 = Chip("ascend950", 253_952, 64, register_based=True)
MI300 = Chip("mi300", 65_536, 304)
ASCEND_CHIPS = (ASCEND_910B, ASCEND_310P, ASCEND_950)
CHIPS = {chip.name: chip for chip in (*ASCEND_CHIPS, MI300)}


@dataclass(frozen=True)
class Settings:
    chip: Chip
    algorithm: str = ""
    tmp_bytes: int | None = None
    pad: bool = True
    reuse_source: bool = False
    cores: int | None = None
    # Independent tiles run together up to about this many elements. 1 is the plain tile loop.
    batch_elements: int = 1 << 19

    def cores_for(self, tiles: int) -> int:
        return min(tiles, self.cores or self.chip.cores)
