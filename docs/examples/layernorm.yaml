op: layernorm
shape: [32, 1024]
dtype: float16
