"""opbench run cases/layernorm.yaml --backend docs/examples/triton_layernorm.py --arrays torch --device cuda

Without a GPU, set TRITON_INTERPRET=1 and leave --device out.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _one_row(x, gamma, beta, y, means, inv_stds, row_stride, column_stride, width, epsilon, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < width

    # Load and widen. The lanes past the row's end stay out of both sums.
    values = tl.load(x + row * row_stride + columns * column_stride, mask=inside, other=0.0).to(tl.float32)
    mean = tl.sum(values) / width
    centred = tl.where(inside, values - mean, 0.0)
    inv_std = 1 / tl.sqrt(tl.sum(centred * centred) / width + epsilon)

    scale = tl.load(gamma + columns, mask=inside).to(tl.float32)
    shift = tl.load(beta + columns, mask=inside).to(tl.float32)
    tl.store(y + row * width + columns, centred * inv_std * scale + shift, mask=inside)
    tl.store(means + row, mean)
    tl.store(inv_stds + row, inv_std)


def layernorm(x, gamma, beta, epsilon):
    rows = x.reshape(-1, x.shape[-1])
    count, width = rows.shape
    y = x.new_empty(x.shape)
    mean, inv_std = x.new_empty(2, count, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    _one_row[(count,)](rows, gamma, beta, y, mean, inv_std, *rows.stride(), width, epsilon, BLOCK=block)
    return y, mean, inv_std
