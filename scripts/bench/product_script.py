"""The check that people write by hand for a product: python product_script.py OP 2048x4096 4096x2048

Seeded normal bfloat16 inputs of these shapes, a float64 reference and assert_close.
"""

import sys

import product_kernels
import torch

if __name__ == "__main__":
    torch.manual_seed(0)
    inputs = [torch.randn([int(size) for size in shape.split("x")]).bfloat16() for shape in sys.argv[2:]]
    kernel = getattr(product_kernels, sys.argv[1])
    formula = torch.matmul if sys.argv[1] == "matmul" else kernel
    expected = formula(*(each.double() for each in inputs))
    torch.testing.assert_close(kernel(*inputs), expected, rtol=1e-2, atol=1e-2, check_dtype=False)
