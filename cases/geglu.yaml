# value * GELU(gate). shape is x's, whose halves along dim are the value and the gate.
op: geglu
dtype: [float16, bfloat16, float32]
cases:
  - name: typical
    shape: [16, 1024]
    approximate: [tanh, erf]
    tags: [core]

  # Sizes that no tile divides: packed, whole and split rows on the simulator.
  - name: ragged
    shape: [[263, 14], [7, 1538], [3, 16406], [74]]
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

  - name: chips
    shape: [12, 2066]
    dtype: float16
    sim: {chip: [ascend310p, ascend950]}

  - name: golden
    shape: [3, 38]
    inputs: {x: {dist: linspace, low: -4, high: 4}}
    tags: [golden]
