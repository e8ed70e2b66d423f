"""Kernels whose mistakes are on no list of opbench's, to show whether its checks generalise."""

import numpy as np
from ml_dtypes import bfloat16

from . import gelus, moments, scans, softmaxes
from .arithmetic import F32, by_reciprocal, coarse, narrow_loads
from .gelus import geglu, geglu_grad
from .kernel import ALL_DTYPES, Kernel
from .norm_gradients import chain_rule, layernorm_backward, layernorm_grad, layernorm_grad_beta
from .norms import layernorm, rmsnorm
from .scans import cumsum
from .softmaxes import softmax
from .sums import blocked, pairwise
from .tampering import (
    aligned_pitch,
    first_tile_repeated,
    flipped_bit,
    hard_coded,
    leading_axes_swapped,
    previous_row,
    rank_two_assumed,
    repeat_row,
    stale_element,
    with_arguments,
    with_outputs,
)

# This fault narrows float32 tensors; 16-bit ones are left to a kernel of their own.
FLOAT32_ONLY = "narrowed-inputs"

PLAIN_SOFTMAX = softmaxes.two_pass()


def last_axis_only(shape, dim):
    return shape[-1]


def reversed_scan(values):
    return scans.in_order(values[..., ::-1])[..., ::-1]


def first_term_twice(values):
    """The accumulator starts at the first term, and the loop still starts at zero."""
    return values[..., :1] + pairwise(values)


def denominator_guard(values, denominator, chip):
    return chip.divide(values, denominator + F32(1e-3))


BY_OPERATOR = {
    "layernorm": {
        "hard-coded-epsilon": hard_coded(layernorm(), epsilon=1e-5),
        "rsqrt-8-bits": layernorm(chip=coarse("rsqrt", 8)),
        "beta-omitted": with_arguments(layernorm(), beta=np.zeros_like),
        "gamma-indexed-within-tile": with_arguments(layernorm(), gamma=first_tile_repeated(256)),
        "aligned-row-pitch": with_arguments(layernorm(), x=aligned_pitch(8)),
        FLOAT32_ONLY: layernorm(chip=narrow_loads(np.float16)),
    },
    "layernorm_grad": {
        "hard-coded-epsilon": hard_coded(layernorm_grad(), epsilon=1e-5),
        "rsqrt-12-bits": layernorm_grad(chip=coarse("rsqrt", 12)),
        "gamma-omitted": with_arguments(layernorm_grad(), gamma=np.ones_like),
        "statistics-of-previous-row": with_arguments(layernorm_grad(), mean=previous_row, variance=previous_row),
        "wrong-exponent": layernorm_grad(form=chain_rule(lambda inv_std, chip: inv_std * inv_std)),
        "stale-element": with_outputs(layernorm_grad(), stale_element, "pd_x"),
    },
    "layernorm_grad_beta": {
        "rank-two-assumed": with_arguments(layernorm_grad_beta(), dy=rank_two_assumed),
        "first-row-twice": layernorm_grad_beta(first_term_twice),
        "tiles-overwrite": layernorm_grad_beta(blocked(128, join=lambda totals: totals[..., -1:])),
        "aligned-row-pitch": with_arguments(layernorm_grad_beta(), res_for_gamma=aligned_pitch(16)),
        "flipped-bit": with_outputs(layernorm_grad_beta(), flipped_bit, "pd_gamma"),
        FLOAT32_ONLY: layernorm_grad_beta(chip=narrow_loads(bfloat16)),
    },
    "cumsum": {
        "hard-coded-axis": hard_coded(cumsum(), axis=-1),
        "reversed-scan": cumsum(reversed_scan),
        "first-row-as-last": cumsum(pick_row=0),
        "leading-axes-swapped": with_arguments(cumsum(), x=leading_axes_swapped),
        "stale-element": with_outputs(cumsum(), stale_element, "y"),
        FLOAT32_ONLY: cumsum(chip=narrow_loads(np.float16)),
    },
    "geglu_grad": {
        "hard-coded-dim": geglu_grad(run_length=last_axis_only),
        "quick-gelu": geglu_grad(gelus.quick_gelu, gelus.quick_gelu),
        "mistyped-constant": geglu_grad(gelus.mistyped_cubic),
        "exp-8-bits": geglu_grad(gelus.sigmoid, chip=coarse("exp", 8)),
        "row-written-twice": with_outputs(geglu_grad(), repeat_row),
        FLOAT32_ONLY: geglu_grad(chip=narrow_loads(np.float16)),
    },
    "layernorm_backward": {
        "hard-coded-epsilon": hard_coded(layernorm_backward(), epsilon=1e-6),
        "rsqrt-8-bits": layernorm_backward(chip=coarse("rsqrt", 8)),
        "gamma-off-by-one": with_arguments(layernorm_backward(), gamma=lambda gamma: np.roll(gamma, -1)),
        "leading-axes-swapped": with_arguments(layernorm_backward(), dy=leading_axes_swapped),
        "row-written-twice": with_outputs(layernorm_backward(), repeat_row, "pd_x"),
        FLOAT32_ONLY: layernorm_backward(chip=narrow_loads(bfloat16)),
    },
    "geglu": {
        "hard-coded-dim": geglu(run_length=last_axis_only),
        "interleaved-halves": geglu(run_length=lambda shape, dim: 1),
        "quick-gelu": geglu(gelus.quick_gelu, gelus.quick_gelu),
        "mistyped-constant": geglu(gelus.mistyped_cubic),
        "reciprocal-12-bits": geglu(gelus.sigmoid, gelus.polynomial_erf, coarse("divide", 12)),
        "flipped-bit": with_outputs(geglu(), flipped_bit, "y"),
    },
    "rmsnorm": {
        "hard-coded-epsilon": hard_coded(rmsnorm(), epsilon=1e-5),
        "epsilon-as-floor": rmsnorm(root=moments.epsilon_as_floor),
        "rsqrt-12-bits": rmsnorm(chip=coarse("rsqrt", 12)),
        "one-plus-gamma": rmsnorm(scale=lambda x, inv_rms, gamma, dtype: x * inv_rms * (1 + gamma)),
        "gamma-indexed-within-tile": with_arguments(rmsnorm(), gamma=first_tile_repeated(1024)),
        "aligned-row-pitch": with_arguments(rmsnorm(), x=aligned_pitch(4)),
    },
    "softmax": {
        "hard-coded-axis": hard_coded(softmax(PLAIN_SOFTMAX), axis=-1),
        "exp-12-bits": softmax(PLAIN_SOFTMAX, coarse("exp", 12)),
        "reciprocal-8-bits": softmax(softmaxes.two_pass(quotient=by_reciprocal), coarse("divide", 8)),
        "online-sum-not-rescaled": softmax(softmaxes.online(256, rescale=False)),
        "maximum-of-first-tile": softmax(softmaxes.two_pass(shift=lambda x: softmaxes.row_max(x[..., :1024]))),
        "maximum-misses-last": softmax(softmaxes.two_pass(shift=lambda x: softmaxes.row_max(x[..., :-1]))),
        "maximum-of-all-rows": softmax(softmaxes.two_pass(shift=np.max)),
        "maximum-starts-finite": softmax(softmaxes.two_pass(shift=lambda x: softmaxes.row_max(x).clip(-1e4))),
        "epsilon-in-denominator": softmax(softmaxes.two_pass(quotient=denominator_guard)),
        FLOAT32_ONLY: softmax(PLAIN_SOFTMAX, narrow_loads(np.float16)),
    },
}

UNLISTED = [
    Kernel(op, fault, function, fault, ("float32",) if fault == FLOAT32_ONLY else ALL_DTYPES)
    for op, functions in BY_OPERATOR.items()
    for fault, function in functions.items()
]
