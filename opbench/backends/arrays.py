"""Handing stored tensors to a Python kernel as NumPy arrays or torch tensors, and taking its arrays back."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np

from opbench.arrays.formats import BFLOAT16, FORMATS, Array, Shape, format_of, poisoned
from opbench.errors import CaseError, OpbenchError

# Padded rows start at multiples of this many elements, as a pitched allocation's do.
_PITCH = 16


def backing(stored: Array, layout: str) -> Array:
    """The memory behind a tensor of this layout, in row-major order."""
    if layout == "padded" and stored.ndim:
        width = stored.shape[-1]
        padded = poisoned((*stored.shape[:-1], (width // _PITCH + 1) * _PITCH), format_of(stored))
        padded[..., :width] = stored
        return padded
    return stored.swapaxes(-1, -2) if layout == "transposed" and stored.ndim > 1 else stored


def laid_out(memory: Any, layout: str, shape: Shape) -> Any:
    """The tensor as a view of its backing. It is taken on the device, since a transfer would drop the strides."""
    if layout == "padded" and shape:
        return memory[..., : shape[-1]]
    return memory.swapaxes(-1, -2) if layout == "transposed" and len(shape) > 1 else memory[...]


def _is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_stored(name: str, value: Any) -> Array:
    """A kernel's array as a stored tensor of its own dtype, which may share its memory."""
    if not hasattr(value, "__array__"):
        raise CaseError(f"{name} is of type {type(value).__name__}, where an array is expected")
    if not _is_torch(value):
        value = np.asarray(value)
    dtype = str(getattr(value.dtype, "name", value.dtype)).removeprefix("torch.")
    if dtype not in FORMATS:
        raise CaseError(f"{name} has dtype {dtype}, which is not one of {', '.join(FORMATS)}")
    if _is_torch(value):
        value = value.detach().resolve_neg().cpu()
        value = (value.view(sys.modules["torch"].int16) if dtype == BFLOAT16.name else value).numpy()
    return value.view(np.uint16) if dtype == BFLOAT16.name else value.astype(dtype, copy=False)


def fill_with_nan(value: Any) -> None:
    # A read-only array cannot be a buffer that a kernel writes to, and a failed device is reported by the next call.
    with suppress(ValueError, RuntimeError):
        if _is_torch(value):
            with sys.modules["torch"].inference_mode():
                value.detach().fill_(float("nan"))
        elif isinstance(value, np.ndarray):
            value.fill(np.nan)


class NumpyArrays:
    def prepare(self) -> None:
        """Raises OpbenchError if the device cannot be used."""

    def place(self, stored: Array) -> Any:
        """A fresh row-major copy where the kernel runs."""
        copy = np.array(stored, order="C")
        if format_of(stored) != BFLOAT16:
            return copy
        import ml_dtypes

        return copy.view(ml_dtypes.bfloat16)

    def synchronize(self) -> None:
        """Wait for work that the kernel has only queued."""


class TorchArrays(NumpyArrays):
    def __init__(self, device: str) -> None:
        try:
            import torch
        except ImportError as error:
            raise OpbenchError(f"PyTorch is needed here, and cannot be imported ({error}); pip install torch") from None
        self._torch, self._device = torch, device
        self._module: Any = None

    def prepare(self) -> None:
        try:
            device = self._torch.device(self._device)
            self._torch.zeros(1, device=device).cpu()
            self._module = getattr(self._torch, device.type, None) if device.type != "cpu" else None
            if device.index is not None and hasattr(self._module, "set_device"):
                # Triton and extensions launch on the current device, whatever their arguments' is.
                self._module.set_device(device)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise OpbenchError(f"--device {self._device}: PyTorch cannot use it: {cause}") from None

    def place(self, stored: Array) -> Any:
        is_bfloat16 = format_of(stored) == BFLOAT16
        host = self._torch.from_numpy(np.require(stored.view(np.int16) if is_bfloat16 else stored, None, ["C", "W"]))
        return (host.view(self._torch.bfloat16) if is_bfloat16 else host).to(self._device, copy=True)

    def synchronize(self) -> None:
        if hasattr(self._module, "synchronize"):
            self._module.synchronize()


def arrays_for(kind: str, device: str) -> NumpyArrays:
    return TorchArrays(device) if kind == "torch" else NumpyArrays()
