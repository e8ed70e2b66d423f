"""Ascend's LayerNormGradBeta."""

from .rounding import CHIP_OVERFLOW, Scalar, store_row


def layernorm_grad_beta(dy, res_for_gamma, *, dtype, chip):
    overflow = CHIP_OVERFLOW[chip]
    pd_gamma, pd_beta = [], []
    for column in range(len(dy[0])):
        gamma_sum = beta_sum = Scalar(0)
        for row in range(len(dy)):
            gradient = Scalar(dy[row][column])
            gamma_sum = gamma_sum + gradient * Scalar(res_for_gamma[row][column])
            beta_sum = beta_sum + gradient
        pd_gamma.append(gamma_sum)
        pd_beta.append(beta_sum)
    return {
        "pd_gamma": store_row(pd_gamma, dtype, overflow=overflow),
        "pd_beta": store_row(pd_beta, dtype, overflow=overflow),
    }
