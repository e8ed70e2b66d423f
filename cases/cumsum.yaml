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

  - name: golden
    shape: [3, 37]
    inputs: {x: {dist: uniform, low: -2, high: 2}}
    tags: [golden]
