# How long may a row be before a float16 accumulator breaks this tolerance, and does the tile size matter?
op: softmax
name: sweep
dtype: float16
shape: [[4, 100], [4, 3000], [4, 30000]]
inputs: {x: {std: 0.1}}
params: {tile: [16, 1024]}
precision: {accumulate: [float32, float16]}
rtol: 0.005
atol: 1e-7
