"""Ascend's LayerNormGrad."""

from .rounding import CHIP_OVERFLOW, Scalar, load_row, require, round_to, store_rows

LANES = 64


def layernorm_grad(dy, x, variance, mean, gamma, *, epsilon, dtype, chip="ascend910b", algorithm="sqrt"):
    """`dy_after` and `x_after` are the inputs after a run with reuse_source, which only float32 honours."""
    require(algorithm, "sqrt", "exp_ln")
    overflow = CHIP_OVERFLOW[chip]
    add_up = lane_sum if chip == "ascend950" else pair_tree
    eps = Scalar(round_to(epsilon, dtype))
    gamma = load_row(gamma)
    columns = range(len(gamma))
    k1 = Scalar(1) / len(gamma)
    k2 = Scalar(2) / len(gamma)

    pd_x, res_for_gamma = [], []
    dy_after = [load_row(row) for row in dy]
    x_after = [load_row(row) for row in x]
    for row in range(len(dy)):
        a = [Scalar(dy[row][i]) * gamma[i] for i in columns]
        d = [Scalar(x[row][i]) - Scalar(mean[row]) for i in columns]
        r, r3 = inverse_roots(Scalar(variance[row]) + eps, algorithm)
        pv = add_up([(a[i] * (d[i] * r3)) * -0.5 for i in columns])
        c = [a[i] * r for i in columns]
        pm = add_up([c[i] * -1 for i in columns]) + pv * (add_up([d[i] * -2 for i in columns]) * k1)
        correction = [((pv * k2) * d[i]) + (pm * k1) for i in columns]
        pd_x.append([correction[i] + c[i] for i in columns])
        res_for_gamma.append([d[i] * r for i in columns])

        if dtype == "float32" and chip == "ascend950":
            dy_after[0], x_after[0] = c, d
        elif dtype == "float32":
            dy_after[row], x_after[row] = correction, d

    return {
        "pd_x": store_rows(pd_x, dtype, overflow=overflow),
        "res_for_gamma": store_rows(res_for_gamma, dtype, overflow=overflow),
        "dy_after": store_rows(dy_after, dtype),
        "x_after": store_rows(x_after, dtype),
    }


def inverse_roots(v, algorithm):
    """v to the powers -1/2 and -3/2."""
    if algorithm == "exp_ln":
        return (v.ln() * -0.5).exp(), (v.ln() * -1.5).exp()
    return 1 / v.sqrt(), 1 / ((v * v) * v).sqrt()


def pair_tree(terms):
    size = LANES
    while size < len(terms):
        size *= 2
    level = terms + [Scalar(0)] * (size - len(terms))
    while len(level) > 1:
        level = [level[i] + level[i + 1] for i in range(0, len(level), 2)]
    return level[0]


def lane_sum(terms):
    lanes = [Scalar(0)] * LANES
    for i, term in enumerate(terms):
        lanes[i % LANES] = lanes[i % LANES] + term
    return pair_tree(lanes)
