# LayerNorm's gradients for gamma and beta: sums over all rows.
op: layernorm_grad_beta
dtype: [float16, bfloat16, float32]
cases:
  - name: typical
    shape: [32, 1024]
    tags: [core]

  # Sizes that no tile divides, in rows and in columns.
  - name: ragged
    shape: [[7, 769], [263, 37], [2, 3, 4099], [2, 3, 5, 100], [1, 77], [1031, 1]]
    tags: [core]

  # Many rows of same-sign values stall a 16-bit accumulator.
  - name: many-rows
    shape: [4099, 37]
    inputs:
      dy: {dist: uniform, low: 0, high: 1}
      res_for_gamma: {mean: 1}
    tags: [core]

  # A sum that cancels keeps every rounding of a 16-bit carry in sight.
  - name: cancelling
    shape: [3, 1101, 40]
    tags: [core]

  # A Python kernel sees NaN between the rows.
  - name: row-stride
    shape: [9, 200]
    inputs: {dy: {layout: padded}, res_for_gamma: {layout: padded}}
    tags: [core]

  - name: column-stride
    shape: [9, 70]
    inputs:
      dy: {layout: transposed}
      res_for_gamma: {layout: transposed}
    tags: [core]

  # The middle third of a fused tensor.
  - name: sliced
    shape: [2, 5, 64]
    inputs:
      dy: {strides: [960, 192, 1], offset: 64}
      res_for_gamma: {strides: [960, 192, 1], offset: 64}
    tags: [core]

  - name: misaligned
    shape: [9, 64]
    inputs:
      dy: {offset: 1}
      res_for_gamma: {offset: 3}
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
    inputs: {dy: {dist: impulse, every: 65537, axis: 0}}
    tags: [core]

  # The accumulators outlive each round, so every buffer size gives the same bits. -v shows the plan.
  - name: rounds
    shape: [3, 11, 128]
    dtype: [float16, float32]
    sim: {pad: false, tmp_bytes: [2048, 10000]}

  - name: chips
    shape: [20, 640]
    dtype: float32
    sim: {chip: [ascend310p, ascend950], reuse_source: true}

  - name: longest-row
    shape: [3, 65536]
    dtype: float16

  - name: float32-gradients
    shape: [256, 96]
    dtype: [float16, bfloat16]
    outputs: {pd_gamma: {dtype: float32}, pd_beta: {dtype: float32}}

  # Small integers add up with no rounding at all.
  - name: integers
    shape: [64, 48]
    dtype: float32
    inputs:
      dy: &small {dist: integers, low: -8, high: 8}
      res_for_gamma: *small
    tolerance: exact

  - name: golden
    shape: [5, 37]
    inputs: {res_for_gamma: {dist: outliers, scale: 100}}
    tags: [golden]
