# Cases for formulas.py, chosen to expose the faults of the kernels beside it.
op: swiglu
dtype: [float16, bfloat16, float32]
cases:
  - {name: typical, shape: [16, 1024]}
  - {name: ragged, shape: [3, 7, 538], inputs: {x: {dist: normal, std: 3}}}
  - {name: wide, shape: [8, 600], inputs: {x: {dist: uniform, low: -100, high: 100}}}
  - {name: slope, shape: [9, 256], alpha: 1.702, inputs: {x: {dist: normal, std: 2}}}
---
op: add_rmsnorm
dtype: [float16, bfloat16, float32]
inputs: {w: {dist: uniform, low: 0.5, high: 2}}
cases:
  - {name: ragged, shape: [3, 5, 769], inputs: {x: {dist: normal, mean: 1}}}
  - {name: long, shape: [4, 16384], inputs: {x: {dist: uniform, low: 1, high: 2}, residual: {dist: uniform, low: 0, high: 1}}}
  - {name: short, shape: [257, 6]}
  - name: tiny
    shape: [8, 256]
    epsilon: [1.0e-6, 1.0e-4]
    inputs: {x: {dist: normal, std: 0.002}, residual: {dist: normal, std: 0.002}}
  - {name: outliers, shape: [8, 1024], inputs: {x: {dist: outliers, rate: 0.002, scale: 1000}}}
---
op: rope
dtype: [float16, bfloat16, float32]
inputs: {positions: {dist: integers, low: 0, high: 15, dtype: int32}}
cases:
  - {name: early, shape: [32, 4, 64]}
  - {name: ragged, shape: [37, 3, 80], inputs: {positions: {dist: integers, low: 0, high: 500}}}
  - {name: far, shape: [48, 2, 128], inputs: {positions: {dist: integers, low: 2049, high: 32000}}}
  - {name: base, shape: [19, 2, 32], base: 500000.0}
---
op: adamw
dtype: [float16, bfloat16, float32]
inputs: {v: {dist: uniform, low: 0.1, high: 2}}
cases:
  - {name: typical, shape: [8, 1024], step: 1000}
  - {name: early, shape: [5, 777], step: 3, lr: 0.1, weight_decay: 0.1, inputs: {p: {dist: normal, std: 0.1}}}
  - name: first
    shape: [3001]
    inputs: {p: {dist: normal, std: 0.002}, m: {dist: constant, value: 0}, v: {dist: constant, value: 0}}
  - name: tiny
    shape: [4, 500]
    step: 20
    lr: 0.05
    beta2: 0.95
    epsilon: 1.0e-3
    inputs:
      p: {dist: normal, std: 0.05}
      g: {dist: normal, std: 0.01}
      m: {dist: normal, std: 0.01}
      v: {dist: uniform, low: 0.0001, high: 0.0004}
---
op: masked_softmax
dtype: [float16, bfloat16, float32]
inputs: {lengths: {dtype: int32}}
cases:
  - {name: short, shape: [200, 9], inputs: {lengths: {dist: integers, low: 1, high: 9}}}
  - name: ragged
    shape: [24, 333]
    scale: 0.3
    inputs: {x: {dist: normal, std: 8}, lengths: {dist: integers, low: 200, high: 333}}
  - name: long
    shape: [4, 16384]
    inputs: {x: {dist: normal, std: 0.3}, lengths: {dist: integers, low: 12000, high: 16384}}
  - name: rising
    shape: [2, 300]
    inputs: {x: {dist: linspace, low: 0, high: 120}, lengths: {dist: constant, value: 300}}
  - name: negative
    shape: [16, 70]
    inputs: {x: {dist: normal, mean: -200, std: 3}, lengths: {dist: integers, low: 1, high: 70}}
---
op: linear_gelu
dtype: [float16, bfloat16, float32]
cases:
  - {name: typical, shape: [32, 256], sizes: {n: 64}, inputs: {w: {dist: normal, std: 0.0625}}}
  - {name: ragged, shape: [37, 77], sizes: {n: 45}, inputs: {w: {dist: normal, std: 0.2}}}
  - name: long
    shape: [8, 4096]
    sizes: {n: 12}
    inputs: {x: {dist: uniform, low: 0, high: 1}, w: {dist: uniform, low: 0, high: 0.05}}
  - name: trough
    shape: [64, 8]
    sizes: {n: 64}
    inputs: {w: {dist: normal, std: 0.1}, bias: {dist: uniform, low: -3.5, high: -2}}
---
op: log_decay
dtype: [float16, bfloat16, float32]
cases:
  - {name: short, shape: [300, 7]}
  - {name: ragged, shape: [2, 3, 333], tau: 3.0, inputs: {x: {dist: normal, mean: 2}}}
  - {name: long, shape: [4, 8192]}
  - {name: wide, shape: [16, 200], inputs: {x: {dist: uniform, low: -100, high: 100}}}
  - {name: open, shape: [16, 40], tau: 1.0, inputs: {x: {dist: uniform, low: 6, high: 9}}}
---
op: batchnorm
dtype: [float16, bfloat16, float32]
inputs: {gamma: {dist: uniform, low: 0.5, high: 2}}
cases:
  - {name: few, shape: [6, 200]}
  - {name: ragged, shape: [333, 37], inputs: {x: {dist: normal, mean: 1}}}
  - {name: many, shape: [8192, 8], inputs: {x: {dist: uniform, low: 1, high: 2}}}
  - {name: offset, shape: [100, 64], inputs: {x: {dist: normal, mean: 200, std: 1}}}
  - {name: tiny, shape: [64, 32], epsilon: [1.0e-5, 1.0e-3], inputs: {x: {dist: normal, std: 0.003}}}
  - {name: outliers, shape: [128, 32], inputs: {x: {dist: outliers, rate: 0.005, scale: 1000}}}
