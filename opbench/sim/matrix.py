"""The matrix unit: an instruction as data, and the arithmetic of a chain of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from opbench.arrays.blocks import spans
from opbench.arrays.formats import FLOAT32, FLOAT64, FP22, Array, Format, binade, round_to

# So many outputs and products are worked on at a time, to stay in the CPU's cache.
_OUTPUTS, _PRODUCTS = 1 << 11, 1 << 16
_FRACTION_BITS, _BIAS = FLOAT64.mantissa_bits, FLOAT64.max_exponent
_EXPONENT_FIELD = 0x7FF << _FRACTION_BITS
# See _largest_exponents. 2^6 exceeds every instruction's length, and the shift centres float32's range in float64's.
_POWER, _SHIFT = 6, 15


@dataclass(frozen=True)
class Instruction:
    """Adds `length` exact products to the accumulator."""

    operands: tuple[Format, ...]
    length: int
    # Each term is truncated to this many fraction bits below the largest exponent, and the sum to `result`.
    # With None, the sum is exact and is rounded to nearest.
    aligned_bits: int | None = None
    result: Format = FLOAT32
    # Whether it was compared with hardware. Otherwise it is an assumption.
    measured: bool = False

    def accumulating_in(self, fmt: Format) -> "Instruction":
        """As it would be with an accumulator of this format, where that is not float32."""
        if fmt == FLOAT32 or fmt == self.result:
            return self
        if self.aligned_bits is None or fmt == FLOAT64:
            return Instruction(self.operands, self.length, result=fmt)
        bits = fmt.mantissa_bits if fmt == FP22 else self.aligned_bits
        return replace(self, aligned_bits=bits, result=fmt, measured=False)

    def __str__(self) -> str:
        if self.length == 1:
            return f"fused multiply-adds in {self.result}"
        kept = "added exactly" if self.aligned_bits is None else f"truncated to {self.aligned_bits} fraction bits"
        return (
            f"{self.length} products a step, {kept}, into {self.result} ({'measured' if self.measured else 'assumed'})"
        )


def multiply(instruction: Instruction, a: Array, b: Array, start: Array, formats: tuple[Format, Format]) -> Array:
    """start + a @ b as float64, by one instruction after another. `start` has the result's shape."""
    *batch, rows, columns = start.shape
    count, depth = math.prod(batch), a.shape[-1]
    a, b = (np.broadcast_to(each, (*batch, *each.shape[-2:])).reshape(count, *each.shape[-2:]) for each in (a, b))
    totals = np.array(start, np.float64, order="C").reshape(count, rows, columns)
    if totals.size and depth:
        length = min(instruction.length, depth)
        left, right = _in_steps(a.swapaxes(1, 2), length), _in_steps(b, length)
        with np.errstate(all="ignore"):
            if instruction.aligned_bits is None:
                _add_exactly(instruction.result, left, right, totals)
            else:
                _add_truncating(instruction, left, right, totals, formats)
    return totals.reshape(start.shape)


def _in_steps(operand: Array, length: int) -> Array:
    """[batch, depth, size] as float64 [steps, batch, length, size]. Zeros fill the last step."""
    count, depth, size = operand.shape
    padded = np.zeros((count, -(-depth // length) * length, size))
    padded[:, :depth] = operand
    return padded.reshape(count, -1, length, size).swapaxes(0, 1)


def _add_exactly(result: Format, left: Array, right: Array, totals: Array) -> None:
    is_native = result.holds(FLOAT32)
    running = totals.astype(result.storage) if is_native else totals
    product = np.multiply if left.shape[2] == 1 else np.matmul
    for steps in spans(len(left), _PRODUCTS // totals.size):
        for term in product(left[steps].swapaxes(2, 3), right[steps]):
            term += running
            running = term.astype(result.storage) if is_native else round_to(term, result)
    totals[...] = running


def _add_truncating(
    instruction: Instruction, left: Array, right: Array, totals: Array, formats: tuple[Format, Format]
) -> None:
    count, rows, columns = totals.shape
    step = _truncating_step(instruction)
    left_weights, right_weights = _weights(left, formats[0]), _weights(right, formats[1])
    length = left.shape[2]
    for batch in spans(count, _OUTPUTS // (rows * columns)):
        for band in spans(rows, _OUTPUTS // columns):
            running = totals[batch, band].flatten()
            for steps in spans(len(left), _PRODUCTS // (length * running.size)):
                a, b = left[steps, batch, :, band], right[steps, batch]
                # The last term of each step is the accumulator.
                terms = np.empty((len(a), length + 1, *totals[batch, band].shape))
                np.einsum("sbkm,sbkn->skbmn", a, b, out=terms[:, :length])
                exponents = _largest_exponents(left_weights[steps, batch, :, band], right_weights[steps, batch])
                for each, largest in zip(terms.reshape(len(a), length + 1, -1), exponents, strict=True):
                    running = step(each, largest, running)
            totals[batch, band] = running.reshape(totals[batch, band].shape)


def _weights(operand: Array, fmt: Format) -> Array:
    """Each factor's exponent e, as 2^(6·(e + 15)). A subnormal has the least normal exponent, and a zero has none."""
    weights = binade(operand, fmt)
    weights *= 2.0**_SHIFT
    weights *= weights * weights
    weights *= weights
    weights *= operand != 0
    return weights


def _largest_exponents(left_weights: Array, right_weights: Array) -> Array:
    """For each step and output, the largest sum of two factors' exponents, in a float64's exponent field.

    The sum of a step's weights is under 2^6 times its largest term, so one matrix product finds every maximum.
    """
    sums = np.matmul(left_weights.swapaxes(2, 3), right_weights).reshape(len(left_weights), -1)
    exponents: Array = sums.view(np.uint64) >> _FRACTION_BITS
    exponents += _POWER * (_BIAS - 2 * _SHIFT) - _BIAS
    exponents //= _POWER
    exponents <<= _FRACTION_BITS
    return exponents


def _truncating_step(instruction: Instruction) -> Callable[[Array, Array, Array], Array]:
    """One instruction, from its products and their largest exponent and the accumulator, to the new accumulator."""
    result = instruction.result
    # A 16-bit result is rounded to nearest.
    truncates = result.bits > 16
    field = np.array(_EXPONENT_FIELD, np.uint64)
    kept = ~np.array((1 << (_FRACTION_BITS - result.mantissa_bits)) - 1, np.uint64)
    reciprocal = np.array((2 * _BIAS + (instruction.aligned_bits or 0)) << _FRACTION_BITS, np.uint64)

    def step(terms: Array, largest: Array, running: Array) -> Array:
        terms[-1] = running
        # Scaled by 2^(aligned_bits - largest exponent), the bits that survive are the integer part.
        np.maximum(largest, running.view(np.uint64) & field, out=largest)
        scale = np.subtract(reciprocal, largest, out=largest).view(np.float64)
        terms *= scale
        total: Array = np.add.reduce(np.trunc(terms, out=terms))
        total /= scale
        if not truncates:
            return round_to(total, result)
        bits = total.view(np.uint64)
        bits &= kept
        return total

    return step
