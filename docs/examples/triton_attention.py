"""opbench run cases/attention.yaml --tag core --backend docs/examples/triton_attention.py --arrays torch --device cuda

Without a GPU, set TRITON_INTERPRET=1 and leave --device out.
"""

import triton
import triton.language as tl

BLOCK = 64


@triton.jit
def _tile(tensor, strides, batch, head, tokens, features, length, D):
    """The addresses of some tokens of one head, and which of them lie inside it."""
    start = tensor + batch * strides[0] + head * strides[1]
    addresses = start + tokens[:, None] * strides[2] + features[None, :] * strides[3]
    return addresses, (tokens[:, None] < length) & (features[None, :] < D)


@triton.jit
def _one_query_tile(
    q, k, v, o, lse, q_strides, k_strides, v_strides, o_strides, H, G, S, T, D, scale,
    CAUSAL: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    number, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(S, BLOCK)
    batch, head = number // tiles // H, number // tiles % H
    queries, features = number % tiles * BLOCK + tl.arange(0, BLOCK), tl.arange(0, WIDTH)
    addresses, inside = _tile(q, q_strides, batch, head, queries, features, S, D)
    q_tile = tl.load(addresses, inside, other=0.0)

    peak = tl.full([BLOCK], float("-inf"), tl.float32)
    norm, total = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    for start in range(0, T, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        addresses, inside = _tile(k, k_strides, batch, head // (H // G), keys, features, T, D)
        scores = tl.dot(q_tile, tl.trans(tl.load(addresses, inside, other=0.0)), input_precision="ieee") * scale
        visible = keys[None, :] < T
        if CAUSAL:
            visible = visible & (keys[None, :] <= queries[:, None] + T - S)
        scores = tl.where(visible, scores, float("-inf"))

        # A query that has seen no key yet must not subtract -inf from -inf.
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        weights, decay = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
        addresses, inside = _tile(v, v_strides, batch, head // (H // G), keys, features, T, D)
        v_tile = tl.load(addresses, inside, other=0.0)
        total = tl.dot(weights.to(v_tile.dtype), v_tile, total * decay[:, None], input_precision="ieee")
        peak, norm = new_peak, norm * decay + tl.sum(weights, 1)

    norm = tl.where(norm == 0, 1.0, norm)
    addresses, inside = _tile(o, o_strides, batch, head, queries, features, S, D)
    tl.store(addresses, total / norm[:, None], inside)
    tl.store(lse + (batch * H + head) * S + queries, peak + tl.log(norm), queries < S)


def attention(q, k, v, o, lse, causal, scale, window, softcap):
    if window or softcap:
        raise NotImplementedError("no windows or soft caps")
    (B, H, S, D), (_, G, T, _) = q.shape, k.shape
    strides = [each.stride() for each in (q, k, v, o)]
    scale, width = D**-0.5 if scale is None else scale, max(16, triton.next_power_of_2(D))
    grid = (B * H * triton.cdiv(S, BLOCK),)
    _one_query_tile[grid](q, k, v, o, lse, *strides, H, G, S, T, D, scale, CAUSAL=causal, BLOCK=BLOCK, WIDTH=width)
