# Softmax along an axis.
op: softmax
dtype: [float16, bfloat16, float32]
cases:
  - name: typical
    shape: [32, 1024]
    tags: [core]

  # Sizes that no tile divides. Beside negative values, padding of 0 would weigh a lot.
  - name: ragged
    shape: [[7, 769], [263, 37], [2, 3, 4099], [129, 3], [77]]
    inputs: {x: {mean: -3}}
    tags: [core]

  # Unequal sizes show a wrong stride or a hard-coded axis.
  - name: rank-3
    shape: [5, 37, 70]
    axis: [-1, 0, 1]
    tags: [core]

  # A long sum of near-equal weights stalls in 16 bits.
  - name: long
    shape: [3, 12301]
    inputs: {x: {dist: uniform, low: 0, high: 1}}
    tags: [core]

  # Without the maximum subtracted, exp overflows here and underflows in the next case.
  - name: large
    shape: [16, 200]
    inputs: {x: {mean: 100, std: 3}}
    tags: [core]

  - name: very-negative
    shape: [16, 200]
    inputs: {x: {mean: -200, std: 3}}
    tags: [core]

  - name: wide-range
    shape: [16, 300]
    inputs: {x: {std: 40}}
    tags: [core]

  # The maximum grows in every tile, so an online softmax must rescale each time.
  - name: ramp
    shape: [2, 4200]
    inputs: {x: {dist: linspace, low: -8, high: 8}}
    tags: [core]

  # A maximum that is taken from an earlier tile overflows here, and one from another row underflows.
  - name: steep
    shape: [3, 4200]
    inputs: {x: {dist: linspace, low: -1500, high: 1500}}
    tags: [core]

  # A maximum that misses the last element overflows.
  - name: last-peak
    shape: [2, 4201]
    inputs: {x: {dist: impulse, value: 200, every: 4201}}
    tags: [core]

  # A running maximum that starts at -10000 instead of -inf is never replaced.
  - name: all-masked
    shape: [8, 200]
    inputs: {x: {mean: -12000, std: 20}}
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

  # Every other element is masked, so some lanes see nothing but -Inf.
  - name: masked-lanes
    shape: [2, 2100]
    inputs: {x: {dist: impulse, every: 2, value: -.inf}}
    tags: [core]

  # Whole tiles are masked: all of this ramp but its last element rounds to -Inf.
  - name: masked-tiles
    shape: [1, 4200]
    inputs: {x: {dist: linspace, low: -1e300, high: 2}}
    tags: [core]

  - name: masked
    shape: [2, 4]
    inputs: {x: {values: [[0.5, -.inf, 2, -.inf], [-.inf, -.inf, -.inf, 1]]}}

  - name: longest-row
    shape: [2, 65536]
    dtype: float32

  # An offset that 32 bits cannot hold. The gap takes no memory on the host.
  - name: past-int32
    shape: [2, 64]
    dtype: float16
    inputs: {x: {strides: [2147483648, 1]}}
    tags: [strides]

  - name: golden
    shape: [3, 37]
    tags: [golden]
