# LayerNorm forward. Cases tagged `core` are the portable suite to point at your own kernel:
#   opbench run cases/ --tag core --backend my_kernels.py
op: layernorm
dtype: [float16, bfloat16, float32]
cases:
  - name: typical
    shape: [32, 1024]
    tags: [core]

  # Sizes that no tile divides. The non-zero mean shows padding that enters the statistics.
  - name: ragged
    shape: [[7, 769], [263, 37], [2, 3, 4099], [2, 3, 5, 100], [77]]
    inputs: {x: {mean: 1}}
    tags: [core]

  # N - 1 is far from N here.
  - name: narrow
    shape: [[5, 1], [67, 4], [129, 7]]
    tags: [core]

  # A long sum of same-sign values stalls in 16 bits.
  - name: long
    shape: [3, 12301]
    inputs: {x: {dist: uniform, low: 0, high: 1}}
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

  - name: constant
    shape: [4, 100]
    inputs: {x: {dist: constant, value: 0.7}}
    tags: [core]

  # An epsilon that underflows gives 0/0. inv_std is 1e6, which float16 cannot hold.
  - name: zero-rows
    shape: [4, 64]
    epsilon: 1e-12
    inputs: {x: {dist: constant, value: 0}}
    outputs: {inv_std: false}
    tags: [core]

  # Every row has its own mean, and every tile of a row too.
  - name: ramp
    shape: [6, 2100]
    inputs: {x: {dist: linspace, low: -4, high: 4}}
    tags: [core]

  # A Python kernel sees NaN between the rows.
  - name: row-stride
    shape: [9, 200]
    inputs: {x: {layout: padded}}
    tags: [core]

  - name: column-stride
    shape: [9, 70]
    inputs:
      x: {layout: transposed}
      gamma: {strides: [2]}
      beta: {strides: [2]}
    tags: [core]

  # The middle third of a fused tensor.
  - name: sliced
    shape: [2, 5, 64]
    inputs: {x: {strides: [960, 192, 1], offset: 64}}
    tags: [core]

  - name: misaligned
    shape: [9, 64]
    inputs:
      x: {offset: 1}
      gamma: {offset: 3}
      beta: {offset: 5}
    tags: [core]

  # One row, repeated.
  - name: expanded
    shape: [9, 70]
    inputs: {x: {strides: [0, 1]}}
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
    inputs: {x: {std: 1e-7}}
    tags: [core]

  - name: tiny-variance
    shape: [9, 100]
    dtype: float16
    epsilon: 1e-12
    inputs: {x: {std: 1e-4}}
    tags: [core]

  - name: transposed
    shape: [9, 200]
    inputs: {x: {layout: transposed}}
    tags: [strides]

  - name: longest-row
    shape: [2, 65536]
    dtype: float16

  - name: host-loop
    shape: [8, 1000]
    sim: {algorithm: welford}

  - name: float32-parameters
    shape: [16, 768]
    dtype: [float16, bfloat16]
    inputs:
      gamma: {dist: uniform, low: 0.5, high: 2, dtype: float32}
      beta: {dtype: float32}
    outputs:
      mean: {dtype: float32}
      inv_std: {dtype: float32}

  # ck_tile's example: its default build truncates to bfloat16, and it checks y at 1e-2.
  - name: ck-example
    shape: [99, 13]
    dtype: bfloat16
    precision: {rounding: truncate}
    inputs:
      x: &half {dist: uniform, low: -0.5, high: 0.5}
      gamma: *half
      beta: *half
    outputs:
      y: {rtol: 1e-2, atol: 1e-2}

  - name: half-compute
    shape: [16, 256]
    dtype: float16
    precision: {compute: float16, accumulate: float32}

  - name: two-axes
    shape: [3, 5, 37]
    normalized_axes: 2
    tags: [variants]

  - name: no-beta
    shape: [7, 100]
    inputs: {beta: false}
    tags: [variants]

  - name: no-parameters
    shape: [7, 100]
    inputs: {gamma: false, beta: false}
    tags: [variants]

  - name: chips
    shape: [[20, 640], [7, 77]]
    dtype: [float16, float32]
    sim: {chip: [ascend910b, ascend310p, ascend950]}
    tags: [chips]

  # An offset that 32 bits cannot hold. The gap takes no memory on the host.
  - name: past-int32
    shape: [2, 64]
    dtype: float16
    inputs: {x: {strides: [2147483648, 1]}}
    tags: [strides]

  - name: golden
    shape: [3, 37]
    tags: [golden]
