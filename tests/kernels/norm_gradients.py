"""The three backward kernels of LayerNorm, and the algebraic forms of the gradient by x."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .arithmetic import F32, IEEE, Chip, quietly, through
from .moments import rsqrt
from .norms import TWO_PASS
from .sums import down_columns, pairwise


@dataclass(frozen=True)
class Rows:
    """What a form of the gradient has to work with."""

    dy: np.ndarray
    x: np.ndarray
    gamma: np.ndarray
    mean: np.ndarray
    inv_std: np.ndarray
    count: np.float32
    total: Callable
    chip: Chip
    # A mean that came from outside may be rounded, so x - mean need not sum to zero.
    mean_is_given: bool

    @property
    def weighted(self):
        return self.dy * self.gamma

    @property
    def normalised(self):
        return (self.x - self.mean) * self.inv_std

    def average(self, values):
        return self.chip.divide(self.total(values), self.count)

    def recentred(self):
        """The normalised values, less the leftover mean that the chain rule's third sum accounts for."""
        normalised = self.normalised
        return normalised - self.average(normalised) if self.mean_is_given else normalised


def cube_by_products(inv_std, chip):
    return inv_std * inv_std * inv_std


def cube_by_exp_ln(inv_std, chip):
    return chip.exp(chip.log(inv_std) * F32(3))


def chain_rule(cube=cube_by_products):
    """The gradients by the variance and by the mean, then their shares of the gradient by x."""

    def form(rows):
        weighted, centred = rows.weighted, rows.x - rows.mean
        by_variance = rows.total(weighted * centred) * (F32(-0.5) * cube(rows.inv_std, rows.chip))
        by_mean = -rows.inv_std * rows.total(weighted) - 2 * by_variance * rows.average(centred)
        return weighted * rows.inv_std + centred * (2 * by_variance / rows.count) + by_mean / rows.count

    return form


def scaled_terms(rows):
    """The chain rule with each factor applied before its sum. Where inv_std is nearly 1, all adds err alike."""
    weighted, centred = rows.weighted, rows.x - rows.mean
    by_variance = rows.total(F32(-0.5) * weighted * centred * cube_by_products(rows.inv_std, rows.chip))
    by_mean = rows.total(-weighted * rows.inv_std) + by_variance * rows.average(-2 * centred)
    return weighted * rows.inv_std + centred * (2 * by_variance / rows.count) + by_mean / rows.count


def two_averages(rows):
    """The c1, c2 form of most GPU kernels."""
    weighted = rows.weighted
    c1, c2 = rows.average(weighted * rows.normalised), rows.average(weighted)
    return (weighted - (rows.recentred() * c1 + c2)) * rows.inv_std


def divide_last(rows):
    """The same with plain sums, and one division by the row length at the end."""
    weighted = rows.weighted
    along = rows.recentred() * rows.total(weighted * rows.normalised)
    return (rows.count * weighted - rows.total(weighted) - along) * (rows.inv_std / rows.count)


def linear_in_x(rows):
    """Never centres x, as vectorised CPU kernels do. Only for a mean computed from x itself."""
    weighted = rows.weighted
    plain, with_x = rows.total(weighted), rows.total(weighted * rows.x)
    slope = (plain * rows.mean - with_x) * rows.inv_std * rows.inv_std * rows.inv_std / rows.count
    offset = -slope * rows.mean - plain * rows.inv_std / rows.count
    return weighted * rows.inv_std + slope * rows.x + offset


def layernorm_grad(
    total=pairwise, form=two_averages, root=rsqrt, chip=IEEE, round_epsilon=False, count=lambda length: length
):
    @quietly
    def kernel(*, dy, x, variance, mean, gamma, epsilon=1e-5):
        epsilon = through(epsilon, dy.dtype) if round_epsilon else F32(epsilon)
        inv_std = root(chip.load(variance), epsilon, chip)
        loaded = map(chip.load, (dy, x, gamma, mean))
        rows = Rows(*loaded, inv_std, F32(count(x.shape[-1])), total, chip, mean_is_given=True)
        return chip.store_all(dy.dtype, pd_x=form(rows), res_for_gamma=rows.normalised)

    return kernel


def parameter_gradients(dy, normalised, total):
    return {"pd_gamma": down_columns(total, dy * normalised), "pd_beta": down_columns(total, dy)}


def layernorm_grad_beta(total=pairwise, chip=IEEE):
    @quietly
    def kernel(*, dy, res_for_gamma):
        return chip.store_all(dy.dtype, **parameter_gradients(chip.load(dy), chip.load(res_for_gamma), total))

    return kernel


def layernorm_backward(
    moments=TWO_PASS, total=pairwise, column_total=pairwise, form=two_averages, root=rsqrt, chip=IEEE
):
    @quietly
    def kernel(*, dy, x, gamma, epsilon=1e-5):
        dtype = dy.dtype
        dy, x, gamma = map(chip.load, (dy, x, gamma))
        mean, variance = moments(x, chip)
        inv_std = root(variance, F32(epsilon), chip)
        rows = Rows(dy, x, gamma, mean, inv_std, F32(x.shape[-1]), total, chip, mean_is_given=False)
        parameters = parameter_gradients(dy, rows.normalised, column_total)
        return chip.store_all(dtype, pd_x=form(rows), **parameters)

    return kernel


# Mistakes


def without_mean_term(rows):
    weighted = rows.weighted
    return (weighted - rows.recentred() * rows.average(weighted * rows.normalised)) * rows.inv_std


def without_variance_term(rows):
    return (rows.weighted - rows.average(rows.weighted)) * rows.inv_std


def without_gamma_in_sums(rows):
    c1, c2 = rows.average(rows.dy * rows.normalised), rows.average(rows.dy)
    return (rows.weighted - (rows.recentred() * c1 + c2)) * rows.inv_std


def unmasked_third_sum(padding):
    """Each padded zero adds 0 - mean to the sum of x - mean."""

    def form(rows):
        stray = -rows.mean * rows.inv_std * F32(padding(rows.x.shape[-1])) / rows.count
        return two_averages(rows) + stray * rows.average(rows.weighted * rows.normalised) * rows.inv_std

    return form
