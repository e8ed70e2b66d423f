"""Kernels with no mistake: float32 arithmetic in the orders that real ones use, rounded to nearest even.

Those named "rounded-..." also pass one intermediate through the storage dtype, as the operator allows.
"""

from . import gelus, norm_gradients, norms, scans, softmaxes
from .arithmetic import FLUSHING, ONE_ULP, TWO_ULP, by_reciprocal
from .gelus import geglu, geglu_grad
from .kernel import LOOP_LIMIT, Kernel
from .moments import exp_ln, merged_tiles, one_over_sqrt, two_pass, welford
from .norm_gradients import chain_rule, divide_last, layernorm_backward, layernorm_grad, layernorm_grad_beta
from .norms import layernorm, rmsnorm
from .scans import cumsum
from .softmaxes import base_two, online, softmax
from .sums import blocked, halving, in_order, lanes, pairwise

LAYERNORM = {
    "in-order": layernorm(two_pass(in_order), one_over_sqrt),
    "pairwise": layernorm(),
    "lanes-4-reciprocal": layernorm(two_pass(lanes(4), by_reciprocal), affine=norms.gain_first),
    "lanes-64-exp-ln": layernorm(two_pass(lanes(64), by_reciprocal), exp_ln),
    "welford-sequential": layernorm(welford(), one_over_sqrt),
    "welford-256-lanes": layernorm(welford(256)),
    "chan-tiles-16-folded-bias": layernorm(merged_tiles(16), one_over_sqrt, norms.folded_bias),
    "welford-32-lanes-folded-shift": layernorm(welford(32), affine=norms.folded_shift, chip=ONE_ULP),
    "lanes-32-noisy": layernorm(two_pass(lanes(32)), one_over_sqrt, chip=TWO_ULP),
    "blocked-128-flushing": layernorm(two_pass(blocked(128)), chip=FLUSHING),
}

LAYERNORM_GRAD = {
    "in-order-chain-rule": layernorm_grad(in_order, chain_rule(), one_over_sqrt),
    "in-order-scaled-terms": layernorm_grad(in_order, norm_gradients.scaled_terms, one_over_sqrt),
    "pairwise-chain-rule": layernorm_grad(pairwise, chain_rule()),
    "lanes-64-exp-ln": layernorm_grad(lanes(64), chain_rule(norm_gradients.cube_by_exp_ln), exp_ln),
    "lanes-256-c1-c2": layernorm_grad(lanes(256)),
    "lanes-4-divide-last": layernorm_grad(lanes(4), divide_last),
    "lanes-32-noisy": layernorm_grad(lanes(32), root=one_over_sqrt, chip=TWO_ULP),
    "blocked-128-flushing": layernorm_grad(blocked(128), chip=FLUSHING),
    "rounded-epsilon-chain-rule": layernorm_grad(blocked(64), chain_rule(), round_epsilon=True),
    "rounded-epsilon-c1-c2": layernorm_grad(halving, chip=ONE_ULP, round_epsilon=True),
}

LAYERNORM_GRAD_BETA = {
    "in-order": layernorm_grad_beta(in_order),
    "pairwise": layernorm_grad_beta(),
    "lanes-4": layernorm_grad_beta(lanes(4)),
    "lanes-32": layernorm_grad_beta(lanes(32)),
    "lanes-256-joined-in-order": layernorm_grad_beta(lanes(256, join=in_order)),
    "blocked-48-in-order": layernorm_grad_beta(blocked(48, in_order)),
    "rows-reversed": layernorm_grad_beta(lambda values: in_order(values[..., ::-1])),
    "blocked-128-flushing": layernorm_grad_beta(blocked(128), FLUSHING),
}

LAYERNORM_BACKWARD = {
    "in-order-chain-rule": layernorm_backward(two_pass(in_order), in_order, in_order, chain_rule(), one_over_sqrt),
    "pairwise-c1-c2": layernorm_backward(),
    "welford-sequential": layernorm_backward(welford(), lanes(4), in_order),
    "welford-256-lanes-divide-last": layernorm_backward(welford(256), lanes(256), lanes(32), divide_last),
    "chan-tiles-16-linear-in-x": layernorm_backward(
        merged_tiles(16), lanes(8), blocked(512, in_order), norm_gradients.linear_in_x
    ),
    "lanes-64-exp-ln": layernorm_backward(
        two_pass(lanes(64), by_reciprocal),
        lanes(64),
        in_order,
        chain_rule(norm_gradients.cube_by_exp_ln),
        exp_ln,
    ),
    "lanes-32-noisy": layernorm_backward(two_pass(lanes(32)), lanes(32), lanes(64), root=one_over_sqrt, chip=TWO_ULP),
    "blocked-128-flushing": layernorm_backward(two_pass(blocked(128)), blocked(128), blocked(32), chip=FLUSHING),
}

RMSNORM = {
    "in-order": rmsnorm(in_order, one_over_sqrt),
    "pairwise": rmsnorm(),
    "lanes-4-reciprocal": rmsnorm(lanes(4), scale=norms.weight_first, quotient=by_reciprocal),
    "lanes-64-exp-ln": rmsnorm(lanes(64), exp_ln),
    "lanes-32-noisy": rmsnorm(lanes(32), one_over_sqrt, chip=TWO_ULP),
    "blocked-128-flushing": rmsnorm(blocked(128), chip=FLUSHING),
    "rounded-normalised": rmsnorm(lanes(256), scale=norms.round_before_gamma),
    "rounded-normalised-noisy": rmsnorm(halving, scale=norms.round_before_gamma, chip=ONE_ULP),
}

CUMSUM = {
    "in-order": cumsum(),
    "doubling": cumsum(scans.doubling),
    "blelloch": cumsum(scans.blelloch),
    "blocked-96-in-order": cumsum(scans.blocked(96)),
    "blocked-32-doubling": cumsum(scans.blocked(32, scans.doubling)),
    "blocked-512-blelloch": cumsum(scans.blocked(512, scans.blelloch, scans.blelloch)),
    "threads-warps-blocks": cumsum(scans.blocked(1024, scans.blocked(4, carry=scans.doubling))),
    "blocked-256-flushing": cumsum(scans.blocked(256), FLUSHING),
}

SOFTMAX = {
    "in-order": softmax(softmaxes.two_pass(in_order)),
    "pairwise": softmax(softmaxes.two_pass()),
    "lanes-4-reciprocal": softmax(softmaxes.two_pass(lanes(4), quotient=by_reciprocal)),
    "lanes-256-exp2": softmax(softmaxes.two_pass(lanes(256), base_two)),
    "lanes-64-log-sum": softmax(softmaxes.by_log_sum(lanes(64))),
    "online-128": softmax(online(128)),
    "online-1024-exp2-noisy": softmax(online(1024, lanes(32), base_two, by_reciprocal), ONE_ULP),
    "lanes-32-noisy": softmax(softmaxes.two_pass(lanes(32)), TWO_ULP),
    "blocked-128-flushing": softmax(softmaxes.two_pass(blocked(128)), FLUSHING),
}


def gated(build, **rounding):
    """Each kernel pairs a form for approximate="tanh" with one for "erf"."""
    return {
        "textbook": build(),
        "sigmoid-erfc": build(gelus.sigmoid, gelus.erfc),
        "two-sided-sigmoid-erfc": build(gelus.two_sided_sigmoid, gelus.erfc, ONE_ULP),
        "tanh-by-exp-polynomial-erf": build(gelus.tanh_by_exp, gelus.polynomial_erf),
        "sigmoid-noisy": build(gelus.sigmoid, chip=TWO_ULP),
        "sigmoid-erfc-flushing": build(gelus.sigmoid, gelus.erfc, FLUSHING),
        "rounded-textbook": build(**rounding),
        "rounded-sigmoid-erfc": build(gelus.sigmoid, gelus.erfc, **rounding),
    }


BY_OPERATOR = {
    "layernorm": LAYERNORM,
    "layernorm_grad": LAYERNORM_GRAD,
    "layernorm_grad_beta": LAYERNORM_GRAD_BETA,
    "cumsum": CUMSUM,
    "geglu_grad": gated(geglu_grad, round_product=True),
    "layernorm_backward": LAYERNORM_BACKWARD,
    "geglu": gated(geglu, round_gelu=True),
    "rmsnorm": RMSNORM,
    "softmax": SOFTMAX,
}

SOUND = [
    Kernel(op, name, function, max_axis=LOOP_LIMIT if name == "welford-sequential" else None)
    for op, functions in BY_OPERATOR.items()
    for name, function in functions.items()
]
