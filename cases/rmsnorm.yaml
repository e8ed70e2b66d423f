# RMSNorm over the last axis.
op: rmsnorm
dtype: [float16, bfloat16, float32]
cases:
  - name: typical
    shape: [32, 1024]
    tags: [core]

  # Sizes that no tile divides. The non-zero mean shows a kernel that subtracts it.
  - name: ragged
    shape: [[7, 769], [263, 37], [2, 3, 4099], [2, 3, 5, 100], [77]]
    inputs: {x: {mean: 1}}
    tags: [core]

  # N - 1 is far from N here, and the rounding of one square is not averaged away.
  - name: narrow
    shape: [[5, 1], [4099, 2], [129, 7]]
    tags: [core]

  # A long sum of squares stalls in 16 bits.
  - name: long
    shape: [3, 12301]
    tags: [core]

  # Squares overflow float16.
  - name: outliers
    shape: [16, 1000]
    inputs: {x: {dist: outliers}}
    tags: [core]

  # Epsilon matters only where the mean square is near it. Several values show one that is hard-coded.
  - name: small-values
    shape: [16, 200]
    epsilon: [1e-3, 1e-6, 1e-12]
    inputs: {x: {std: 0.001}}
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
    tags: [core]

  # A floor under the mean square shows only where epsilon is far below it.
  - name: tiny-values
    shape: [9, 100]
    dtype: [bfloat16, float32]
    epsilon: 1e-20
    inputs: {x: {std: 1e-7}}
    tags: [core]

  - name: tiny-values
    shape: [9, 100]
    dtype: float16
    epsilon: 1e-12
    inputs: {x: {std: 1e-4}}
    tags: [core]

  - name: zero-rows
    shape: [4, 64]
    inputs: {x: {dist: impulse, every: 2, axis: 0, value: 0.7}}
    tags: [core]

  - name: longest-row
    shape: [2, 65536]
    dtype: float16
    sim: {chip: [ascend910b, ascend950]}

  - name: two-axes
    shape: [3, 5, 37]
    normalized_axes: 2
    tags: [variants]

  - name: no-gamma
    shape: [7, 100]
    inputs: {gamma: false}
    tags: [variants]

  # An offset that 32 bits cannot hold. The gap takes no memory on the host.
  - name: past-int32
    shape: [2, 64]
    dtype: float16
    inputs: {x: {strides: [2147483648, 1]}}
    tags: [strides]

  - name: golden
    shape: [3, 37]
    inputs: {gamma: {dist: integers, low: -3, high: 3}}
    tags: [golden]
