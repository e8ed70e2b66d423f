"""opbench run cases/matmul.yaml --tag core --backend docs/examples/triton_matmul.py --arrays torch --device cuda

Without a GPU, set TRITON_INTERPRET=1 and leave --device out.
"""

import math

import triton
import triton.language as tl

BLOCK = 64


@triton.jit
def _tile(tensor, strides, batch, rows, columns, height, width):
    """The addresses of one tile of one matrix, and which of them lie inside it."""
    addresses = tensor + batch * strides[0] + rows[:, None] * strides[1] + columns[None, :] * strides[2]
    return addresses, (rows[:, None] < height) & (columns[None, :] < width)


@triton.jit
def _one_tile(a, b, c, y, a_strides, b_strides, c_strides, y_strides, M, N, K, BLOCK: tl.constexpr):
    # All tiles lie along the grid's first axis, since the others end at 65,535.
    number, across, down = tl.program_id(0).to(tl.int64), tl.cdiv(N, BLOCK), tl.cdiv(M, BLOCK)
    batch = number // across // down
    rows = number // across % down * BLOCK + tl.arange(0, BLOCK)
    columns = number % across * BLOCK + tl.arange(0, BLOCK)

    addresses, inside = _tile(c, c_strides, batch, rows, columns, M, N)
    total = tl.load(addresses, inside, other=0.0).to(tl.float32)
    for start in range(0, K, BLOCK):
        ks = start + tl.arange(0, BLOCK)
        addresses, inside = _tile(a, a_strides, batch, rows, ks, M, K)
        left = tl.load(addresses, inside, other=0.0)
        addresses, inside = _tile(b, b_strides, batch, ks, columns, K, N)
        right = tl.load(addresses, inside, other=0.0)
        # Without "ieee", float32 operands are cut to TF32, and the case must say `precision: {matmul: tf32}`.
        total = tl.dot(left, right, total, input_precision="ieee")
    addresses, inside = _tile(y, y_strides, batch, rows, columns, M, N)
    tl.store(addresses, total, inside)


def matmul(a, b, c, y):
    *batch, M, N = y.shape
    K, count = a.shape[-1], math.prod(batch)
    c = a.new_zeros(()) if c is None else c
    shapes = ((M, K), (K, N), (M, N), (M, N))
    tensors = [
        each.expand(*batch, *shape).reshape(count, *shape) for each, shape in zip((a, b, c, y), shapes, strict=True)
    ]
    grid = (count * triton.cdiv(M, BLOCK) * triton.cdiv(N, BLOCK),)
    _one_tile[grid](*tensors, *(each.stride() for each in tensors), M, N, K, BLOCK=BLOCK)
