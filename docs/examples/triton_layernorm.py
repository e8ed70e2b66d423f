"""opbench run cases/layernorm.yaml --tag core --backend docs/examples/triton_layernorm.py --arrays torch --device cuda

Without a GPU, set TRITON_INTERPRET=1 and leave --device out.
"""

import triton
import triton.language as tl

# Short rows share a program, up to this many elements.
TILE = 4096


@triton.jit
def _some_rows(
    x, gamma, beta, y, means, inv_stds, strides, count, width, epsilon, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (rows < count) & (columns < width)

    # Load and widen. The lanes past a row's end stay out of both sums.
    values = tl.load(x + rows * strides[0] + columns * strides[1], mask=inside, other=0.0).to(tl.float32)
    mean = tl.sum(values, 1, keep_dims=True) / width
    centred = tl.where(inside, values - mean, 0.0)
    inv_std = 1 / tl.sqrt(tl.sum(centred * centred, 1, keep_dims=True) / width + epsilon)

    scale = tl.load(gamma + columns, mask=columns < width).to(tl.float32)
    shift = tl.load(beta + columns, mask=columns < width).to(tl.float32)
    tl.store(y + rows * width + columns, centred * inv_std * scale + shift, mask=inside)
    tl.store(means + rows, mean, mask=rows < count)
    tl.store(inv_stds + rows, inv_std, mask=rows < count)


def layernorm(x, gamma, beta, y, mean, inv_std, epsilon):
    rows = x.reshape(-1, x.shape[-1])
    count, width = rows.shape
    block = triton.next_power_of_2(width)
    together = max(1, TILE // block)
    tensors = (rows, gamma.contiguous(), beta.contiguous(), y, mean, inv_std)
    grid = (triton.cdiv(count, together),)
    _some_rows[grid](*tensors, rows.stride(), count, width, epsilon, ROWS=together, BLOCK=block)
