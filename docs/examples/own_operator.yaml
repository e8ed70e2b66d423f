op: scaled_l2
dtype: [float16, bfloat16, float32]
cases:
  - name: ragged
    shape: [[7, 769], [2, 3, 4099]]
  # Epsilon matters only where a row's length is near its root.
  - name: small
    shape: [16, 200]
    epsilon: [1e-3, 1e-6]
    inputs: {x: {std: 0.001}}
