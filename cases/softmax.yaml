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

  - name: masked
    shape: [2, 4]
    inputs: {x: {values: [[0.5, -.inf, 2, -.inf], [-.inf, -.inf, -.inf, 1]]}}

  - name: longest-row
    shape: [2, 65536]
    dtype: float32

  - name: golden
    shape: [3, 37]
    tags: [golden]
