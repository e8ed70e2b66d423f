# Symmetric quantisation. dtype is x's; q is float8_e4m3fn and scale is float32 unless stated.
op: quantize
dtype: [float16, bfloat16, float32]
cases:
  - name: typical
    shape: [16, 1024]
    block: [null, 128]
    tags: [core]

  # Sizes that no tile divides.
  - name: ragged
    shape: [[7, 769], [263, 37], [2, 3, 4099], [77]]
    tags: [core]

  # The last block of each row is short.
  - name: ragged-blocks
    shape: [3, 7, 200]
    block: 48
    tags: [core]

  # The scale is a power of two, and the largest values of a block may saturate.
  - name: mx
    shape: [[16, 256], [19, 100]]
    scheme: mx
    tags: [core]

  # The largest magnitude is not the maximum.
  - name: negative
    shape: [9, 200]
    inputs: {x: {mean: -5}}
    tags: [core]

  # Most of q is subnormal or zero.
  - name: outliers
    shape: [8, 1000]
    inputs: {x: {dist: outliers, scale: 10000}}
    tags: [core]

  # A floor under the scale shows.
  - name: small-values
    shape: [9, 128]
    scheme: [absmax, mx]
    inputs: {x: {std: 1e-6}}
    tags: [core]

  - name: tiny-values
    shape: [9, 128]
    dtype: [bfloat16, float32]
    inputs: {x: {std: 1e-15}}
    tags: [core]

  # Two blocks in three are all zeros, and give zeros with a finite scale.
  - name: zero-blocks
    shape: [4, 192]
    block: 32
    scheme: [absmax, mx]
    inputs: {x: {dist: impulse, every: 96, value: 0.7}}
    tags: [core]

  # The scale is 1, and the rest of the row lies half way between two values of q.
  - name: ties
    shape: [1, 12]
    scheme: [absmax, mx]
    inputs: {x: {values: [448, 17, 19, -17, -19, 1.0625, 1.1875, 272, 304, 432, 0.0009765625, 0.0029296875]}}
    tags: [core]

  # More rows than a grid's second axis holds.
  - name: grid-limit
    shape: [65537, 2]
    tags: [core]

  - name: empty
    shape: [0, 32]
    tags: [core]

  # A Python kernel sees these views, with NaN in their gaps.
  - name: sliced
    shape: [9, 64]
    inputs: {x: {strides: [192, 1], offset: 64}}
    tags: [core]

  - name: misaligned
    shape: [9, 64]
    inputs: {x: {offset: 1}}
    tags: [core]

  - name: column-stride
    shape: [9, 70]
    inputs: {x: {layout: transposed}}
    tags: [core]

  - name: expanded
    shape: [9, 70]
    inputs: {x: {strides: [0, 1]}}
    tags: [core]

  - name: int8
    shape: [19, 333]
    block: [null, 128]
    outputs: {q: {dtype: int8}}
    tags: [variants]

  - name: e5m2
    shape: [19, 333]
    scheme: [absmax, mx]
    dtype: bfloat16
    outputs: {q: {dtype: float8_e5m2}}
    tags: [variants]

  - name: mxfp4
    shape: [19, 128]
    scheme: mx
    dtype: bfloat16
    outputs: {q: {dtype: float4_e2m1fn}, scale: {dtype: float8_e8m0fnu}}
    tags: [variants]

  - name: golden
    shape: [3, 37]
    block: 16
    tags: [golden]
