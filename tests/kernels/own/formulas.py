"""Eight operators as a user would write them."""

import numpy as np

import opbench


@opbench.operator(inputs={"x": "... 2*n"}, outputs={"y": "... n"}, rowwise=True)
def swiglu(x, *, alpha=1.0):
    gate, up = np.split(x, 2, axis=-1)
    return gate / (1 + np.exp(-alpha * gate)) * up


@opbench.operator(inputs={"x": "... n", "residual": "... n", "w": "n"}, outputs={"y": "... n", "h": "... n"})
def add_rmsnorm(x, residual, w, *, epsilon=1e-6):
    h = opbench.rounded(x + residual)
    return h / np.sqrt(np.mean(h * h, axis=-1, keepdims=True) + epsilon) * w, h


@opbench.operator(inputs={"x": "t h d", "positions": "t"}, outputs={"y": "t h d"})
def rope(x, positions, *, base=10000.0):
    d = x.shape[-1]
    angle = np.einsum("t,f->tf", positions, base ** (-np.arange(0, d, 2) / d))[:, None, :]
    cos, sin = np.cos(angle), np.sin(angle)
    a, b = x[..., : d // 2], x[..., d // 2 :]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


@opbench.operator(
    inputs={"p": "... n", "g": "... n", "m": "... n", "v": "... n"},
    outputs={"p_new": "... n", "m_new": "... n", "v_new": "... n"},
)
def adamw(p, g, m, v, *, lr=1e-3, beta1=0.9, beta2=0.999, epsilon=1e-8, weight_decay=0.01, step=1):
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    update = m / (1 - beta1**step) / (np.sqrt(v / (1 - beta2**step)) + epsilon)
    return p - lr * (update + weight_decay * p), m, v


@opbench.operator(inputs={"x": "b n", "lengths": "b"}, outputs={"y": "b n"})
def masked_softmax(x, lengths, *, scale=1.0):
    s = np.where(np.arange(x.shape[-1]) < lengths[:, None], x * scale, -np.inf)
    e = np.exp(s - s.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


@opbench.operator(inputs={"x": "m k", "w": "n k", "bias": "n"}, outputs={"y": "m n"})
def linear_gelu(x, w, bias):
    z = np.einsum("mk,nk->mn", x, w) + bias
    return 0.5 * z * (1 + opbench.erf(z / np.sqrt(2)))


@opbench.operator(inputs={"x": "... n"}, outputs={"y": "... n"}, rowwise=True)
def log_decay(x, *, tau=16.0):
    """The cumulative log forget gate of gated linear attention."""
    return np.cumsum(np.minimum(x, 0) - np.log1p(np.exp(-np.abs(x))), axis=-1) / tau


@opbench.operator(inputs={"x": "r c", "gamma": "c", "beta": "c"}, outputs={"y": "r c", "mu": "c", "sigma": "c"})
def batchnorm(x, gamma, beta, *, epsilon=1e-5):
    mu = x.mean(axis=0)
    sigma = np.sqrt(x.var(axis=0) + epsilon)
    return {"y": (x - mu) / sigma * gamma + beta, "mu": mu, "sigma": sigma}
