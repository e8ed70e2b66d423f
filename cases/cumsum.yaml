# Inclusive prefix sums. last_row is y.reshape(-1, y.shape[-1])[-1], whichever axis is scanned.
op: cumsum
dtype: [float16, bfloat16, float32]
cases:
  - name: typical
    shape: [32, 1024]
    tags: [core]

  # Sizes that no tile divides, along the scan and across it.
  - name: ragged
    shape: [[7, 769], [263, 37], [67, 1]]
    axis: [-1, 0]
    tags: [core]

  # Unequal sizes show a wrong stride or a hard-coded axis.
  - name: rank-3
    shape: [3, 37, 70]
    axis: [-1, 0, 1]
    outputs: {last_row: false}
    tags: [core]

  # Same-sign values stall a 16-bit accumulator, and many tiles show the carry.
  - name: long
    shape: [[3, 12301], [40003]]
    inputs: {x: {dist: uniform, low: 0, high: 1}}
    tags: [core]

  - name: long-first-axis
    shape: [4099, 5]
    axis: 0
    inputs: {x: {dist: uniform, low: 0, high: 1}}
    tags: [core]

  # A sum that cancels keeps every rounding of a 16-bit carry in sight.
  - name: cancelling
    shape: [6, 9001]
    tags: [core]

  # A step on the last element of every tile: the carry alone moves it on.
  - name: tile-edges
    shape: [2, 4200]
    inputs: {x: {dist: impulse, every: 16, value: 0.3}}
    tags: [core]

  - name: outliers
    shape: [4, 1000]
    inputs: {x: {dist: outliers}}
    tags: [core]

  # A Python kernel sees NaN between the rows.
  - name: row-stride
    shape: [9, 200]
    inputs: {x: {layout: padded}}
    tags: [core]

  - name: column-stride
    shape: [9, 70]
    inputs: {x: {layout: transposed}}
    tags: [core]

  # The middle third of a fused tensor.
  - name: sliced
    shape: [2, 5, 64]
    inputs: {x: {strides: [960, 192, 1], offset: 64}}
    tags: [core]

  - name: misaligned
    shape: [9, 64]
    inputs: {x: {offset: 1}}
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

  # The library alone: rounds of 16 rows in the smallest buffer that it accepts. -v shows the plan.
  - name: rounds
    shape: [40, 160]
    dtype: float32
    sim: {pad: false, tmp_bytes: [20480, 40960]}

  - name: sklansky
    shape: [50, 3000]
    axis: [-1, 0]
    dtype: [float16, float32]
    sim: {chip: ascend950, algorithm: sklansky}

  - name: longest-row
    shape: [2, 65536]
    dtype: float16

  - name: float32-output
    shape: [8, 512]
    dtype: [float16, bfloat16]
    outputs: {y: {dtype: float32}, last_row: false}

  # An explicit tolerance: abs(actual - expected) <= atol + rtol * abs(expected).
  - name: explicit-tolerance
    shape: [32, 160]
    dtype: float32
    inputs: {x: {dist: uniform, low: -10, high: 10}}
    rtol: 1e-5
    atol: 1e-4

  # NaN and Inf spread along the scan, and must stand in the same places.
  - name: special-values
    shape: [16, 24]
    dtype: float16
    inputs: {x: {dist: special}}
    tags: [golden]

  - name: directions
    shape: [5, 300]
    exclusive: [false, true]
    reverse: [false, true]
    axis: [-1, 0]
    dtype: float16
    tags: [variants]

  - name: integers
    shape: [5, 3000]
    dtype: [int32, int64]
    exclusive: [false, true]
    tags: [variants]

  - name: counting
    shape: [5, 300]
    dtype: bool
    outputs: {y: {dtype: int64}, last_row: false}
    tags: [variants]

  # An offset that 32 bits cannot hold. The gap takes no memory on the host.
  - name: past-int32
    shape: [2, 64]
    dtype: float16
    inputs: {x: {strides: [2147483648, 1]}}
    tags: [strides]

  - name: golden
    shape: [3, 37]
    inputs: {x: {dist: uniform, low: -2, high: 2}}
    tags: [golden]
