op: softmax
name: old
shape: [2, 3]
dtype: [float16, bfloat16, float32]
