# LayerNorm's gradient for x. variance and mean are computed from x and rounded, unless a case gives them.
op: layernorm_grad
dtype: [float16, bfloat16, float32]
cases:
  - name: typical
    shape: [32, 1024]
    tags: [core]

  # Sizes that no tile divides. Non-zero means make both correction terms large.
  - name: ragged
    shape: [[7, 769], [263, 37], [2, 3, 4099], [2, 3, 5, 100]]
    inputs: {dy: {mean: 1}, x: {mean: 1}, gamma: {mean: 1, std: 0.5}}
    tags: [core]

  - name: narrow
    shape: [[67, 4], [129, 7]]
    tags: [core]

  # A long sum of same-sign values stalls in 16 bits.
  - name: long
    shape: [3, 12301]
    inputs:
      dy: {dist: uniform, low: 0, high: 1}
      gamma: {dist: uniform, low: 0.5, high: 2}
    tags: [core]

  # Epsilon matters only where the variance is near it. Several values show one that is hard-coded.
  - name: small-variance
    shape: [16, 200]
    epsilon: [1e-3, 1e-5, 1e-6]
    inputs: {x: {std: 0.003}}
    tags: [core]

  - name: constant
    shape: [4, 100]
    inputs: {x: {dist: constant, value: 0.7}}
    tags: [core]

  - name: outliers
    shape: [16, 1000]
    inputs: {x: {dist: outliers}}
    tags: [core]

  # The variance is used as given, not computed again.
  - name: given-variance
    shape: [9, 130]
    inputs: {variance: {dist: uniform, low: 0.5, high: 2}}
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

  # The 950 sums in lanes, the others in a tree.
  - name: chips
    shape: [20, 640]
    dtype: [float16, float32]
    sim: {chip: [ascend310p, ascend950], algorithm: [sqrt, exp_ln]}

  # The library alone, with no caller to pad: rounds of 8 rows, then a tail. -v shows the plan.
  - name: rounds
    shape: [3, 11, 128]
    dtype: float32
    sim: {pad: false, tmp_bytes: 30000, reuse_source: [false, true]}

  - name: longest-row
    shape: [2, 65536]
    dtype: float16

  - name: float32-statistics
    shape: [16, 768]
    dtype: [float16, bfloat16]
    inputs: {variance: {dtype: float32}, mean: {dtype: float32}}

  - name: epsilon-underflow
    shape: [2, 32]
    dtype: float16
    epsilon: 1e-12
    inputs: {x: {dist: constant, value: 0}, dy: {std: 0.001}}
    sim: {xfail: "epsilon has the tensor's dtype, and in float16 1e-12 is 0"}

  - name: golden
    shape: [3, 37]
    tags: [golden]
