# LayerNorm's whole gradient, as autograd defines it.
op: layernorm_backward
dtype: [float16, bfloat16, float32]
cases:
  - name: typical
    shape: [32, 1024]
    tags: [core]

  # Sizes that no tile divides. Non-zero means show padding and make both correction terms large.
  - name: ragged
    shape: [[7, 769], [263, 37], [2, 3, 4099], [2, 3, 5, 100]]
    inputs: {dy: {mean: 1}, x: {mean: 1}, gamma: {mean: 1, std: 0.5}}
    tags: [core]

  - name: narrow
    shape: [[67, 4], [129, 7]]
    tags: [core]

  # Same-sign values stall a 16-bit accumulator, along a row or down the rows.
  - name: long
    shape: [[3, 12301], [4099, 19]]
    inputs:
      dy: {dist: uniform, low: 0, high: 1}
      gamma: {dist: uniform, low: 0.5, high: 2}
    tags: [core]

  # E[x^2] - E[x]^2 cancels. The rows are short, because the budget of a mean grows with its length.
  - name: large-mean
    shape: [[128, 24], [32, 200]]
    inputs: {x: {mean: 1000, std: 3}}
    tags: [core]

  # Squares overflow float16.
  - name: outliers
    shape: [16, 1000]
    inputs: {x: {dist: outliers}}
    tags: [core]

  # Epsilon matters only where the variance is near it. Several values show one that is hard-coded.
  - name: small-variance
    shape: [16, 200]
    epsilon: [1e-3, 1e-5, 1e-12]
    inputs: {x: {std: 0.003}}
    tags: [core]

  - name: zero-rows
    shape: [4, 64]
    inputs: {x: {dist: constant, value: 0}}
    tags: [core]

  # A Python kernel sees NaN between the rows.
  - name: row-stride
    shape: [9, 200]
    inputs: {dy: {layout: padded}, x: {layout: padded}}
    tags: [core]

  - name: column-stride
    shape: [9, 70]
    inputs:
      dy: {layout: transposed}
      x: {layout: transposed}
      gamma: {strides: [2]}
    tags: [core]

  # The middle third of a fused tensor.
  - name: sliced
    shape: [2, 5, 64]
    inputs:
      dy: {strides: [960, 192, 1], offset: 64}
      x: {strides: [960, 192, 1], offset: 64}
    tags: [core]

  - name: misaligned
    shape: [9, 64]
    inputs:
      dy: {offset: 1}
      x: {offset: 3}
      gamma: {offset: 5}
    tags: [core]

  # One row, repeated, as autograd hands on the gradient of a sum over rows.
  - name: expanded
    shape: [9, 70]
    inputs: {dy: {strides: [0, 1]}}
    tags: [core]

  - name: empty
    shape: [0, 64]
    tags: [core]

  # More rows than a grid's second axis holds.
  - name: grid-limit
    shape: [65537, 2]
    inputs: {x: {std: 0.003}}
    tags: [core]

  # A floor under the variance shows only where epsilon is far below it.
  - name: tiny-variance
    shape: [9, 100]
    dtype: [bfloat16, float32]
    epsilon: 1e-20
    inputs: {x: {std: 8e-7}}
    tags: [core]

  - name: tiny-variance
    shape: [9, 100]
    dtype: float16
    epsilon: 1e-12
    inputs: {x: {std: 1e-4}, dy: {std: 0.01}}
    tags: [core]

  # The two Ascend kernels as the library chains them: what passes between them has the tensor's dtype.
  - name: saved-statistics
    shape: [64, 768]
    dtype: [float16, bfloat16]
    precision: {statistics: storage}

  - name: chips
    shape: [20, 640]
    dtype: float16
    sim: {chip: [ascend310p, ascend950]}

  - name: two-axes
    shape: [3, 5, 37]
    normalized_axes: 2
    tags: [variants]

  - name: no-gamma
    shape: [7, 100]
    inputs: {gamma: false}
    tags: [variants]

  # As the forward pass saved them, in float32.
  - name: given-statistics
    shape: [7, 100]
    inputs: {mean: true, inv_std: true}
    tags: [variants]

  # An offset that 32 bits cannot hold. The gap takes no memory on the host.
  - name: past-int32
    shape: [2, 64]
    dtype: float16
    inputs: {dy: {strides: [2147483648, 1]}}
    tags: [strides]

  - name: golden
    shape: [3, 37]
    tags: [golden]
