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

  - name: longest-row
    shape: [2, 65536]
    dtype: float16
    sim: {chip: [ascend910b, ascend950]}

  - name: golden
    shape: [3, 37]
    inputs: {gamma: {dist: integers, low: -3, high: 3}}
    tags: [golden]
