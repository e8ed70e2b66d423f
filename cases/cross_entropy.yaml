# Softmax cross-entropy against class labels. shape is that of the logits, [T, V].
op: cross_entropy
dtype: [float16, bfloat16, float32]
cases:
  - name: typical
    shape: [16, 1024]
    reduction: [mean, sum, none]
    tags: [core]

  # Sizes that no tile divides. Beside negative logits, padding of 0 would weigh a lot.
  - name: ragged
    shape: [[7, 769], [263, 37]]
    inputs: {logits: {mean: -3}}
    tags: [core]

  # With few classes, some labels get nearly all the weight, and p - 1 cancels.
  - name: narrow
    shape: [300, 5]
    reduction: none
    inputs: {logits: {std: 3}}
    tags: [core]

  # A long sum of near-equal weights stalls in 16 bits.
  - name: long
    shape: [3, 12301]
    reduction: none
    inputs: {logits: {dist: uniform, low: 0, high: 1}}
    tags: [core]

  # The mean is over the rows that count.
  - name: ignored
    shape: [8, 37]
    reduction: [mean, none]
    inputs: {target: {values: [3, -100, 36, 0, -100, -100, 17, 3]}}
    tags: [core]

  - name: ignored-class
    shape: [40, 4]
    ignore_index: 2
    tags: [core]

  - name: smoothed
    shape: [[67, 7], [5, 769]]
    label_smoothing: 0.1
    inputs: {logits: {mean: 1, std: 3}}
    tags: [core]

  # Without the maximum subtracted, exp overflows here and underflows in the next case.
  - name: large
    shape: [16, 200]
    inputs: {logits: {mean: 100, std: 3}}
    tags: [core]

  # A running maximum that starts at 0 or at -10000 is never replaced.
  - name: very-negative
    shape: [16, 200]
    inputs: {logits: {mean: -12000, std: 20}}
    tags: [core]

  # A label's probability underflows, and its loss must not.
  - name: wide-range
    shape: [16, 300]
    reduction: none
    inputs: {logits: {std: 40}}
    tags: [core]

  # The maximum grows in every tile, so an online sum must rescale each time.
  - name: ramp
    shape: [2, 4200]
    reduction: none
    inputs: {logits: {dist: linspace, low: -8, high: 8}}
    tags: [core]

  # Every other class is masked, so some lanes see nothing but -Inf.
  - name: masked-lanes
    shape: [2, 2100]
    inputs:
      logits: {dist: impulse, every: 2, value: -.inf}
      target: {values: [0, 2098]}
    tags: [core]

  # Whole tiles are masked: the first 256 classes.
  - name: masked-tiles
    shape: [1, 260]
    inputs:
      target: {values: [258]}
      logits:
        values: [
          -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf,
          -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf,
          -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf,
          -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf,
          -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf,
          -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf,
          -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf,
          -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf,
          -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf,
          -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf,
          -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf,
          -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf,
          -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf,
          -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf,
          -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf,
          -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf, -.inf,
          0.3, -1.2, 2.1, 0.8]
    tags: [core]

  # More rows than a grid's second axis holds, and a long sum of losses.
  - name: grid-limit
    shape: [65537, 2]
    tags: [core]

  - name: empty
    shape: [0, 32]
    reduction: [sum, none]
    tags: [core]

  # A Python kernel sees these views, with NaN or a marker in their gaps.
  - name: sliced
    shape: [9, 64]
    inputs: {logits: {strides: [192, 1], offset: 64}, target: {strides: [2], offset: 1}}
    tags: [core]

  - name: misaligned
    shape: [9, 64]
    inputs: {logits: {offset: 1}}
    tags: [core]

  - name: column-stride
    shape: [9, 70]
    inputs: {logits: {layout: transposed}}
    tags: [core]

  - name: expanded
    shape: [9, 70]
    inputs: {logits: {strides: [0, 1]}}
    tags: [core]

  - name: float32-loss
    shape: [2, 50257]
    dtype: bfloat16
    inputs: {target: {dtype: int32}}
    outputs: {loss: {dtype: float32}}
    tags: [variants]

  - name: golden
    shape: [3, 37]
    label_smoothing: 0.1
    inputs: {target: {values: [36, -100, 4]}}
    tags: [golden]
