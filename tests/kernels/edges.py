"""Kernels that are right on ordinary tensors, and wrong on a view, a large grid, a masked row or a tiny variance."""

from dataclasses import replace
from functools import wraps

import numpy as np

from . import SOUND
from .arithmetic import F32
from .kernel import Kernel
from .norm_gradients import layernorm_backward, layernorm_grad
from .norms import layernorm, rmsnorm
from .softmaxes import softmax, two_pass
from .sums import tiles

GRID_LIMIT = 65_535


def _reading(kernel, misread):
    """Attention's v, matmul's b, or else the first input is read at the offset and strides that `misread` gives."""

    @wraps(kernel)
    def edited(**arguments):
        name = next(each for each in ("v", "b", *arguments) if each in arguments)
        tensor = arguments[name]
        memory = tensor.base.view(tensor.dtype)
        offset = (tensor.ctypes.data - memory.ctypes.data) // tensor.itemsize
        offset, strides = misread(offset, [stride // tensor.itemsize for stride in tensor.strides], tensor.shape)
        places = offset + np.tensordot(strides, np.indices(tensor.shape), 1)
        return kernel(**arguments | {name: np.take(memory, places, mode="clip")})

    return edited


MISREADINGS = {
    "column-stride-ignored": lambda offset, strides, shape: (offset, [*strides[:-1], 1]),
    "stride-0-taken-for-dense": lambda offset, strides, shape: (offset, [each or shape[-1] for each in strides]),
    "start-rounded-down": lambda offset, strides, shape: (offset - offset % 4, strides),
    "slice-offset-lost": lambda offset, strides, shape: (offset % 16, strides),
}


def _capped(kernel):
    """Rows beyond the grid's limit read as zeros."""

    @wraps(kernel)
    def edited(**arguments):
        name, tensor = next(iter(arguments.items()))
        rows = tensor.reshape(-1, tensor.shape[-1]).copy() if tensor.size else tensor
        rows[GRID_LIMIT:] = 0
        return kernel(**arguments | {name: rows.reshape(tensor.shape)})

    return edited


def _unguarded(split):
    """An online softmax in which a part that holds nothing but -Inf gives -Inf - -Inf."""

    def method(x, chip):
        peaks = split(x).max(axis=-1)
        return two_pass()(x, chip) + (peaks - peaks).sum(axis=-1, keepdims=True)

    return method


def _floored(variance, epsilon, chip):
    return chip.rsqrt(np.maximum(variance, F32(1e-12)) + epsilon)


def _edges_of(sound):
    yield from (replace(sound, name=name, function=_reading(sound.function, how)) for name, how in MISREADINGS.items())
    # Attention's case is slow to simulate, and comes in one dtype.
    dtypes = ("float16",) if sound.op.startswith("attention") else sound.dtypes
    yield replace(sound, name="grid-capped", function=_capped(sound.function), dtypes=dtypes)


_ONE_SOUND_KERNEL_EACH = {kernel.op: kernel for kernel in reversed(SOUND)}.values()

UNLISTED = [
    *(replace(kernel, fault=kernel.name) for sound in _ONE_SOUND_KERNEL_EACH for kernel in _edges_of(sound)),
    *(
        Kernel(make.__name__, "variance-floor", make(root=_floored), "variance-floor", ("bfloat16", "float32"))
        for make in (layernorm, rmsnorm, layernorm_grad, layernorm_backward)
    ),
    *(
        Kernel("softmax", name, softmax(_unguarded(split)), name)
        for name, split in {
            "masked-lane-unguarded": lambda x: tiles(x, 256, -np.inf).swapaxes(-1, -2),
            "masked-tile-unguarded": lambda x: tiles(x, 1024, -np.inf),
        }.items()
    ),
]
