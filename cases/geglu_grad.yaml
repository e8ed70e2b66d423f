# The gradient of value * GELU(gate). shape is dy's; x is twice as long along dim.
op: geglu_grad
dtype: [float16, bfloat16, float32]
cases:
  - name: typical
    shape: [16, 1024]
    approximate: [tanh, erf]
    tags: [core]

  # Sizes that no tile divides: packed, whole and split rows on the simulator.
  - name: ragged
    shape: [[263, 7], [7, 769], [3, 8203], [37]]
    tags: [core]

  - name: gate-first
    shape: [9, 150]
    activate_left: true
    approximate: [tanh, erf]
    tags: [core]

  # Unequal sizes show a wrong stride or a hard-coded dim.
  - name: rank-3
    shape: [4, 10, 38]
    dim: [-1, 0, 1]
    tags: [core]

  # The two GELUs differ most near -3.
  - name: negative-gates
    shape: [8, 500]
    approximate: [tanh, erf]
    inputs: {x: {mean: -3, std: 0.5}}
    tags: [core]

  # An unguarded exp overflows float32 beyond 10, and a cube overflows float16 beyond 40.
  - name: large-gates
    shape: [8, 500]
    approximate: [tanh, erf]
    inputs: {x: {dist: uniform, low: -100, high: 100}}
    tags: [core]

  # A Python kernel sees NaN between the rows.
  - name: row-stride
    shape: [9, 200]
    inputs: {x: {layout: padded}}
    tags: [core]

  - name: column-stride
    shape: [9, 70]
    inputs:
      dy: {layout: transposed}
      x: {layout: transposed}
    tags: [core]

  # The middle third of a fused tensor.
  - name: sliced
    shape: [2, 5, 64]
    inputs:
      dy: {strides: [960, 192, 1], offset: 64}
      x: {strides: [1920, 384, 1], offset: 128}
    tags: [core]

  - name: misaligned
    shape: [9, 64]
    inputs:
      dy: {offset: 1}
      x: {offset: 3}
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
    shape: [65537, 1]
    tags: [core]

  # The saved gelu is used as given, not computed again.
  - name: given-gelu
    shape: [9, 130]
    inputs: {gelu: {dist: normal}}
    tags: [core]

  # Each chip has its own form of the derivative. -v shows the tiling path.
  - name: chips
    shape: [[600, 13], [12, 1033], [2, 9000]]
    dtype: [float16, float32]
    sim: {chip: [ascend310p, ascend950]}

  - name: longest-row
    shape: [2, 65536]
    dtype: float16

  - name: float32-output
    shape: [8, 256]
    dtype: bfloat16
    outputs: {dx: {dtype: float32}}

  # value * dy is 90,000 before the derivative scales it back into float16's range.
  - name: product-overflow
    shape: [1, 2]
    dtype: float16
    inputs:
      dy: {values: [300, 300]}
      x: {values: [300, 300, -1, -2]}
    sim: {chip: ascend310p, xfail: "the half multiply saturates at 65504, which gives a finite wrong answer"}

  - name: golden
    shape: [3, 19]
    tags: [golden]
