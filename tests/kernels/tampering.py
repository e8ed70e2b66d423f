"""Wrappers that spoil a kernel from outside: its arguments, its outputs, or its choice of types."""

from functools import wraps
from inspect import signature

import numpy as np

from .arithmetic import quietly


def with_arguments(kernel, **edits):
    """Pass each named argument through its edit, which must not work in place."""

    @wraps(kernel)
    @quietly
    def edited(**arguments):
        call = signature(kernel).bind(**arguments)
        call.apply_defaults()
        return kernel(**call.arguments | {name: edit(call.arguments[name]) for name, edit in edits.items()})

    return edited


def hard_coded(kernel, **attributes):
    @wraps(kernel)
    def fixed(**arguments):
        return kernel(**arguments | attributes)

    return fixed


def with_outputs(kernel, edit, *names):
    """Let `edit` change the named outputs in place, or all of them, each seen as [rows, columns]."""

    @wraps(kernel)
    @quietly
    def edited(**arguments):
        outputs = kernel(**arguments)
        for name in names or outputs:
            edit(as_matrix(outputs[name]))
        return outputs

    return edited


def swapped(kernel, first, second):
    @wraps(kernel)
    def edited(**arguments):
        outputs = kernel(**arguments)
        return outputs | {first: outputs[second], second: outputs[first]}

    return edited


def gradient_halves_swapped(kernel):
    """Reads x properly, but writes each half of dx where the other belongs."""

    @wraps(kernel)
    def edited(**arguments):
        dx, dim = kernel(**arguments)["dx"], arguments.get("dim", -1)
        return {"dx": np.roll(dx, dx.shape[dim] // 2, axis=dim)}

    return edited


def in_storage_dtype(build):
    """A template whose author used the tensor's type for a temporary: `build` maps that type to a kernel."""

    @wraps(build(np.float16))
    def instantiated(**arguments):
        first = arguments["dy" if "dy" in arguments else "x"]
        return build(first.dtype)(**arguments)

    return instantiated


def as_matrix(values):
    return values.reshape(-1, values.shape[-1] if values.ndim else 1)


# Edits of outputs


def unwritten(matrix):
    matrix[...] = 0


def tail_columns(size, fill):
    def edit(matrix):
        matrix[:, matrix.shape[1] // size * size :] = fill

    return edit


def tail_rows(size, fill):
    return lambda matrix: tail_columns(size, fill)(matrix.T)


def repeat_row(matrix):
    """The last row gets the buffer of the one before it."""
    if len(matrix) > 1:
        matrix[-1] = matrix[-2]


def stale_element(matrix):
    """One element, in the middle, holds its neighbour's value."""
    flat = matrix.reshape(-1)
    flat[flat.size // 2] = flat[flat.size // 2 - 1]


def flipped_bit(matrix):
    """One element has the top bit of its fraction flipped."""
    top_fraction_bit = {"float16": 9, "bfloat16": 6, "float32": 22}[matrix.dtype.name]
    matrix.reshape(-1).view(f"u{matrix.itemsize}")[matrix.size // 3] ^= 1 << top_fraction_bit


# Edits of inputs


def aligned_pitch(multiple):
    """Dense rows are read as if each began on a multiple of `multiple` elements."""

    def edit(values):
        rows, width = as_matrix(values).shape
        addresses = np.arange(rows)[:, None] * (width + -width % multiple) + np.arange(width)
        return np.take(values, addresses, mode="wrap").reshape(values.shape)

    return edit


def leading_axes_swapped(values):
    """[B, S, H] is read as if it were stored as [S, B, H]."""
    return values.swapaxes(0, 1).reshape(values.shape) if values.ndim > 2 else values


def first_tile_repeated(size):
    """A parameter is indexed by the position within the tile."""
    return lambda values: values[np.arange(values.size) % size]


def previous_row(values):
    return np.roll(as_matrix(values), 1, axis=0).reshape(values.shape)


def rank_two_assumed(values):
    """The row count is taken from the first axis alone."""
    if values.ndim <= 2:
        return values
    matrix = as_matrix(values).copy()
    matrix[values.shape[0] :] = 0
    return matrix.reshape(values.shape)
