"""Kernels for attention and attention_backward. A comment on a broken kernel says what exposes it."""

import math

import numpy as np

from .instructions import F32, LOG2E, chop, load, narrow, pad, store, through, tiles, total, whole
from .kernel import FINE, HALVES, SINGLE, broken, sound


def _key_heads(heads, groups, bug):
    return np.arange(heads) % groups if bug == "heads-modulo" else np.arange(heads) // (heads // groups)


def _scale(scale, d, bug):
    scale = 1 / math.sqrt(d) if scale is None or bug == "scale-ignored" else scale
    return scale * 1.004 if bug == "scale-off" else scale


def _visible(queries, keys, columns, causal, window, bug):
    """[queries, columns]; columns beyond `keys` are padding."""
    behind = np.arange(queries)[:, None] + (0 if bug == "top-left" else keys - queries) - np.arange(columns)
    keep = np.ones(behind.shape, bool)
    if causal:
        keep &= behind >= {"sees-next-key": -1, "misses-own-key": 1}.get(bug, 0)
    if window is not None:
        keep &= np.abs(behind) < window + (bug == "window-inclusive")
    return keep


def _product(a, b, bug):
    return chop(a) @ chop(b) if bug == "tf32" else a @ b


def _scores(q, k, keep, scale, softcap, dtype, bug, unit=1.0):
    """The masked scores times `unit`, and the softcap's slope."""
    s, slope = narrow(_product(q, k.swapaxes(-1, -2), bug), dtype, bug == "scores-16"), 1
    if softcap is None or bug == "softcap-ignored":
        s = s * (scale * unit)
    else:
        t = np.tanh(s * (scale / softcap))
        t = chop(t) if bug == "fast-tanh" else t
        s, slope = t * (softcap * unit), 1 - t * t
    fill = -1e4 if bug == "finite-mask" else -softcap if bug == "mask-before-softcap" and softcap else -np.inf
    return np.where(keep, s, F32(fill)), slope


def _finite(top):
    return np.where(top == -np.inf, 0, top)


def _online(s, v, tile, exp, p_dtype, dtype, bug):
    """The running maximum, sum and unnormalised output over these keys."""
    top = np.full((*s.shape[:-1], 1), 0 if bug == "maximum-from-0" else -np.inf, F32)
    norm, acc = np.zeros_like(top), np.zeros((*s.shape[:-1], v.shape[-1]), F32)
    for j in tiles(s.shape[-1], tile):
        last, top = top, np.maximum(top, s[..., j].max(axis=-1, keepdims=True))
        if bug == "no-maximum":
            top = np.zeros_like(top)
        shift = top if bug == "empty-tile-unguarded" else _finite(top)
        p, rescale = exp(s[..., j] - shift), exp(last - shift)
        norm = narrow(norm * (1 if bug == "sum-not-rescaled" else rescale) + total(p), dtype, bug == "row-sum-16")
        acc = acc * (1 if bug == "output-not-rescaled" else rescale) + _product(through(p, p_dtype), v[..., j, :], bug)
        acc = narrow(acc, dtype, bug == "accumulator-16")
    return top, norm, acc


def _softmax_product(s, v, dtype, tile=64, splits=1, round_p="before", base2=False, bug=None):
    """o and lse in float32. P is rounded "before" or "after" it is normalised, or not at all."""
    exp, p_dtype = np.exp2 if base2 else np.exp, dtype if round_p == "before" else F32
    keys = tiles(s.shape[-1], max(1, math.ceil(s.shape[-1] / splits))) or [slice(0)]
    parts = [_online(s[..., j], v[..., j, :], tile, exp, p_dtype, dtype, bug) for j in keys]
    tops, norms, accs = (np.stack(t) for t in zip(*parts, strict=True))
    top = _finite(tops.max(axis=0))
    weights = 1 if bug == "splits-not-rescaled" else exp(tops - top)
    norm = (norms * weights).sum(axis=0)
    inverse = np.where(norm == 0, 0, 1 / norm)
    o = through(exp(s - top) * inverse, dtype) @ v if round_p == "after" else (accs * weights).sum(axis=0) * inverse
    return o, (top / LOG2E if base2 else top) + np.log(norm)


def attention(tile=64, base2=False, bug=None, **form):
    def kernel(q, k, v, causal=False, scale=None, window=None, softcap=None):
        dtype, keys, heads = q.dtype, k.shape[2], _key_heads(q.shape[1], k.shape[1], bug)
        q, k, v = load(q, k[:, heads], v[:, heads])
        if bug == "zero-padding":
            k, v = pad(k, tile, axis=2), pad(v, tile, axis=2)
        if bug == "last-keys":
            k, v = k[:, :, : whole(keys, tile)], v[:, :, : whole(keys, tile)]
        keep = _visible(q.shape[2], keys, k.shape[2], causal, window, bug)
        s, _ = _scores(q, k, keep, _scale(scale, q.shape[3], bug), softcap, dtype, bug, LOG2E if base2 else 1)
        o, lse = _softmax_product(s, v, dtype, tile, base2=base2, bug=bug, **form)
        if bug == "last-queries":
            o[:, :, whole(o.shape[2], 16) :] = 0
        lse = narrow(lse, dtype, bug == "lse-16") * (LOG2E if bug == "lse-base-2" else 1)
        return store(dtype, bug == "truncated", o=o) | store(F32, lse=lse[..., 0])

    return kernel


def attention_backward(tile=64, rounds=True, d_from_o=True, scale_first=False, base2=False, bug=None):
    """With `rounds` O, P and dS pass through the dtype, as in FlashAttention."""

    def kernel(do, q, k, v, causal=False, scale=None, window=None, softcap=None):
        dtype, groups, keys = do.dtype, k.shape[1], k.shape[2]
        operand, heads = dtype if rounds else F32, _key_heads(q.shape[1], groups, bug)
        do, q, k, v = load(do, q, k[:, heads], v[:, heads])
        scale, (exp, unit) = _scale(scale, q.shape[3], bug), (np.exp2, LOG2E) if base2 else (np.exp, 1)
        keep = _visible(q.shape[2], keys, keys, causal, window, bug)
        s, slope = _scores(q, k, keep, scale, softcap, dtype, bug, unit)
        o, lse = _softmax_product(s, v, dtype, round_p="before" if rounds else None, base2=base2)
        lse = narrow(lse, dtype, bug == "lse-16")
        p = exp(s - (lse if bug == "empty-row-unguarded" else _finite(lse)) * unit)
        dp = _product(do, v.swapaxes(-1, -2), bug)
        d = total(do * through(o, operand)) if d_from_o else total(p * dp)
        ds = p * (dp if bug == "no-d" else dp - d) * (1 if bug == "no-softcap-slope" else slope)
        p, ds = through(p, operand), through(ds * scale if scale_first else ds, operand)
        dq, dk, dv = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v)
        for j in tiles(whole(keys, tile) if bug == "last-keys" else keys, tile):
            dq = narrow(dq + _product(ds[..., j], k[:, :, j], bug), dtype, bug == "dq-atomics-16")
        for i in tiles(whole(q.shape[2], tile) if bug == "last-queries" else q.shape[2], tile):
            dk = dk + _product(ds[:, :, i].swapaxes(-1, -2), q[:, :, i], bug)
            dv = narrow(dv + _product(p[:, :, i].swapaxes(-1, -2), do[:, :, i], bug), dtype, bug == "dv-accumulator-16")
        if not scale_first:
            dq, dk = dq * scale, dk * (1 if bug == "dk-unscaled" else scale)
        members = slice(-1, None) if bug == "group-overwritten" else slice(None)
        dk, dv = (np.stack([t[:, heads == g][:, members].sum(axis=1) for g in range(groups)], 1) for t in (dk, dv))
        if bug == "dk-for-dv":
            dk, dv = dv, dk
        return store(dtype, dq=dq, dk=dk, dv=dv)

    return kernel


def _in_both(bug, fault=None, **options):
    return [broken(make, bug, fault, **options) for make in (attention, attention_backward)]


SOUND = [
    *(sound(attention, f"flash-{tile}", tile=tile) for tile in (16, 64)),
    sound(attention, "flash-exp2", tile=128, base2=True),
    sound(attention, "p-normalised", round_p="after"),
    sound(attention, "p-float32", tile=32, round_p=None),
    sound(attention, "one-tile", tile=2**20, round_p=None),
    sound(attention, "split-keys", tile=32, splits=3),
    sound(attention, "split-keys-exp2", splits=8, base2=True, round_p=None),
    sound(attention_backward, "flash"),
    sound(attention_backward, "flash-exp2", tile=128, base2=True),
    sound(attention_backward, "scale-in-ds", tile=16, scale_first=True),
    sound(attention_backward, "d-from-p", tile=32, d_from_o=False),
    sound(attention_backward, "float32-inside", rounds=False),
]
FAULTY = [
    *_in_both("scale-off", "wrong-constant"),  # in bfloat16: lse, or scores of 10 and more
    *_in_both("scale-ignored", "wrong-constant"),  # a stated scale
    *_in_both("sees-next-key", "mask-shifted"),  # causal
    *_in_both("misses-own-key", "mask-shifted"),  # causal
    *_in_both("top-left", "mask-shifted"),  # causal, S != T
    *_in_both("window-inclusive", "mask-shifted"),  # a window
    *_in_both("heads-modulo", "heads-mismapped"),  # 1 < G < H
    *_in_both("last-keys", "tail-dropped"),  # ragged T
    *_in_both("last-queries", "tail-dropped"),  # ragged S
    *_in_both("tf32", "narrow-operands", dtypes=SINGLE),
    *_in_both("scores-16", "narrow-intermediate"),  # large scores
    *_in_both("lse-16", "narrow-intermediate"),  # large scores
    broken(attention, "fast-tanh", "approximate-function"),  # a softcap that large scores reach
    broken(attention, "accumulator-16", "narrow-accumulator", tile=16),  # long T, v of one sign
    broken(attention, "row-sum-16", "narrow-accumulator", tile=16),  # long T
    broken(attention, "sum-not-rescaled", "rescale-missing"),  # T of several tiles
    broken(attention, "output-not-rescaled", "rescale-missing"),  # T of several tiles
    broken(attention, "splits-not-rescaled", "rescale-missing", splits=3),
    broken(attention, "no-maximum", "exp-overflow"),  # scores above 89
    broken(attention, "zero-padding", "padding-counted"),  # ragged T, not causal
    broken(attention, "lse-base-2", "wrong-constant"),
    broken(attention, "truncated", "truncating-cast", HALVES, round_p=None),  # only a bias: rounding P may err as much
    broken(attention_backward, "no-d", "term-missing"),
    broken(attention_backward, "no-softcap-slope", "term-missing"),  # a softcap
    broken(attention_backward, "fast-tanh", "approximate-function", FINE),  # a softcap that large scores reach
    broken(attention_backward, "dk-unscaled", "wrong-constant"),
    broken(attention_backward, "group-overwritten", "heads-mismapped"),  # G < H
    broken(attention_backward, "dk-for-dv", "outputs-swapped"),
    broken(attention_backward, "dq-atomics-16", "narrow-accumulator", tile=128),  # long T, k and v correlated
    broken(attention_backward, "dv-accumulator-16", "narrow-accumulator", tile=16),  # long S, do of one sign
]
UNLISTED = [
    *_in_both("finite-mask"),  # a query with no key
    *_in_both("mask-before-softcap"),  # a small softcap and a mask
    *_in_both("softcap-ignored"),
    broken(attention, "maximum-from-0"),  # all scores below -104
    broken(attention, "empty-tile-unguarded"),  # a window, or a query with no key
    broken(attention_backward, "empty-row-unguarded"),  # a query with no key
]
