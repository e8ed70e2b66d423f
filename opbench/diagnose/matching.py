"""Whether a wrong formula reproduces an output: within its own budget, and clearly better than the right one."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, islice
from typing import Any

import numpy as np

from opbench.arrays.formats import BFLOAT16, FLOAT16, Array, round_to
from opbench.diagnose.excerpt import Excerpt, Formula
from opbench.diagnose.intercept import traced
from opbench.diagnose.sampling import summed_terms
from opbench.judge.results import Cause
from opbench.ops.mistakes import tile_sizes
from opbench.sim import faults

# A few elements may sit on an overflow threshold or a rounding tie, where kernels differ.
NEARLY_ALL = 0.995
_MISSES_PER_SUSPECT = 0.05
_FINALISTS = 6
_HARD_CODED = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8)
# Wrong formulas for summed outputs read the whole input, so only this many elements' worth are tried.
_SUMMED_WORK = 1 << 22


@dataclass(frozen=True)
class Candidate:
    name: str
    description: str
    values: Callable[[Excerpt], Array]
    # None where the sound formula's budget serves.
    budget: Callable[[Excerpt], Array] | None = None


def _misfit(excerpt: Excerpt, values: Array) -> float:
    """How much of the suspects' error remains beyond the final cast, from 0 to 1."""
    suspects = excerpt.suspects
    cast = excerpt.grain[suspects]
    left, error = np.maximum(excerpt.distance(values)[suspects] - cast, 0), excerpt.error[suspects] - cast
    return float(np.fmin(left / error.clip(1e-300, 1e300), 1).mean())


def _scatter(excerpt: Excerpt, values: Array) -> float:
    """A measure of closeness over all elements, by which rival causes are ranked."""
    beyond = np.maximum(excerpt.distance(values) - excerpt.grain, 0)
    return float(np.log1p(np.fmin(beyond / excerpt.arithmetic_bound, 1e9), where=beyond > 0, out=beyond).sum())


def _has_the_right_size(excerpt: Excerpt, values: Array, bound: Array) -> bool:
    """Regress the error on the candidate's effect. Many elements fix the slope far more finely than one ULP."""
    weights = 1 / np.maximum(excerpt.allowed, excerpt.allowance(values, bound))
    effect, left = (values - excerpt.expected) * weights, (excerpt.actual - values) * weights
    usable = np.isfinite(effect) & (np.abs(left) <= 1)
    if not usable.any() or (excerpt.rounded(values) == excerpt.actual)[usable].mean() > 0.995:
        return True
    effect, left = np.where(usable, effect, 0), np.where(usable, left, 0)
    # A sound kernel's own errors can share a sign along a row, but use little of their bound.
    drift = np.nan_to_num(np.abs(effect) * excerpt.arithmetic_bound * weights, posinf=0)
    lean, variance, power, drift = (
        each.sum(axis=1) for each in (effect * left, (effect * left) ** 2, effect**2, drift)
    )
    in_each_line = np.abs(lean) <= 4 * np.sqrt(variance) + drift / 3 + power / 500
    overall = abs(lean.sum()) <= 4 * np.sqrt(variance.sum()) + drift.sum() / 10 + power.sum() / 1000
    return bool(overall and in_each_line.mean() > 0.8)


def _has_a_nameless_rival(excerpt: Excerpt, scatter: float) -> bool:
    """Whether a constant factor, or another number in an attribute's place, does better than this scatter."""
    weights = np.where(np.isfinite(excerpt.error), excerpt.expected / np.square(excerpt.allowed), 0)
    scaled = excerpt.expected * (np.nansum(weights * excerpt.actual) / np.nansum(weights * excerpt.expected))
    if _scatter(excerpt, scaled) < (clearly_less := 0.7 * scatter - 1):
        return True
    for name, asked in excerpt.problem.attributes.items():
        for other in _HARD_CODED if isinstance(asked, float) else ():
            values = excerpt.evaluate(partial(_overriding, excerpt.formula, {name: other}))
            # A far smaller number is as good as none, so it must do clearly better. For another, a tie is enough.
            enough = clearly_less if other < asked / 20 else scatter
            if _misfit(excerpt, values) <= 0.5 and _scatter(excerpt, values) <= enough:
                return True
    return False


def has_narrow_inputs(excerpt: Excerpt) -> bool:
    """Whether sound arithmetic on inputs cut to 16 bits gives the outputs. That resembles several faults."""
    if not any(each.itemsize > 2 for each in excerpt.inputs):
        return False
    results = (excerpt.evaluate(wrap=partial(round_to, fmt=fmt)) for fmt in (FLOAT16, BFLOAT16))
    return any(excerpt.within(values, excerpt.bound).all() for values in results)


def _overriding(formula: Formula, wrong: dict[str, float], *inputs: Any, **attributes: Any) -> Any:
    return formula(*inputs, **attributes | wrong)


def reproduced(excerpt: Excerpt, values: Array, bound: Array) -> Array | None:
    """The elements that match, if the values explain the failure."""
    matched, suspects = excerpt.within(values, bound), excerpt.suspects
    if matched.mean() < NEARLY_ALL or (~matched).sum() > _MISSES_PER_SUSPECT * suspects.sum():
        return None
    # Among so few values, one of many candidates could come close by chance.
    if matched.size < 4 and not (excerpt.error > 1000 * excerpt.allowed).any():
        return None
    return matched if _misfit(excerpt, values) <= 0.5 and _has_the_right_size(excerpt, values, bound) else None


def scaled_bound(excerpt: Excerpt, values: Array) -> Array:
    """The sound budget, for values that a fault has made larger."""
    sizes = (np.nan_to_num(np.abs(each), posinf=0).mean(axis=1, keepdims=True) for each in (values, excerpt.expected))
    growth = np.nan_to_num(np.divide(*sizes), nan=1, posinf=1)
    return excerpt.bound * np.maximum(growth, 1) + (excerpt.bound > 2 * excerpt.arithmetic_bound) * (
        2 * excerpt.cast_error(values)
    )


def best_matches(excerpt: Excerpt, candidates: Iterable[Candidate], screened: bool = True) -> list[Cause]:
    """Try all on the worst rows, and the closest few on the whole excerpt. One cause a name, the closest first."""
    probe = excerpt.take(excerpt.worst_lines(1024, 8)) if screened else excerpt
    tried = ((each, each.values(probe)) for each in candidates)
    scored = [(float(f"{_scatter(probe, values):.3g}"), each) for each, values in tried if _misfit(probe, values) < 0.7]
    close = [each for _, each in sorted(scored, key=lambda pair: pair[0])]
    # Variants of one fault often agree on the worst rows, and must not crowd out the others.
    finalists = [
        each for place, each in enumerate(close) if sum(other.name == each.name for other in close[:place]) < _FINALISTS
    ]
    found: dict[str, tuple[float, Cause]] = {}
    for each in finalists[: 2 * _FINALISTS]:
        if each.name in found or _misfit(excerpt, values := each.values(excerpt)) > 0.5:
            continue
        bound = each.budget(excerpt) if each.budget else scaled_bound(excerpt, values)
        if (matched := reproduced(excerpt, values, bound)) is not None:
            evidence = f"matches {each.description} on {excerpt.share_text(matched)}"
            found[each.name] = (_scatter(excerpt, values), Cause(each.name, evidence))
    if found and _has_a_nameless_rival(excerpt, min(scatter for scatter, _ in found.values())):
        return []
    return _ranked(list(found.values()))


def _ranked(found: list[tuple[float, Cause]]) -> list[Cause]:
    """Drop those that are clearly worse than the best, and say so when the best has an equal."""
    found = sorted(found, key=lambda pair: float(f"{pair[0]:.3g}"))
    causes = [cause for scatter, cause in found if scatter <= 2 * found[0][0] + 2]
    if len(causes) > 1:
        rivals = " or ".join(cause.name for cause in causes[1:])
        causes[0] = replace(causes[0], evidence=f"{causes[0].evidence}; this case cannot tell it from {rivals}")
    return causes


def wrong_formulas(excerpt: Excerpt) -> Iterator[Candidate]:
    for each in faults.mistakes(excerpt.problem):
        values, budget = (partial(method, formula=each.formula) for method in (Excerpt.evaluate, Excerpt.budget))
        yield Candidate(each.name, each.description, values, budget)


def wrong_terms(excerpt: Excerpt) -> list[Cause]:
    """The operator's wrong formulas, for outputs that are sums over all rows."""
    problem = excerpt.problem
    count = max(1, _SUMMED_WORK // int(np.prod(problem.shape)))
    candidates = []
    for each in islice(faults.mistakes(problem), count):
        terms = summed_terms(problem, each.formula, list(excerpt.widths), excerpt.places[:, 0])
        wrong = replace(excerpt, inputs=terms)
        candidates.append(Candidate(each.name, each.description, partial(_fixed, wrong.expected)))
    return best_matches(excerpt, candidates, screened=False)


def _fixed(values: Array, excerpt: Excerpt) -> Array:
    return values


def exchanges(excerpt: Excerpt) -> Iterator[Candidate]:
    def exchanged(first: slice, second: slice, field: str, part: Excerpt) -> Array:
        source = getattr(part, field)
        values = source.copy()
        values[:, first], values[:, second] = source[:, second], source[:, first]
        return values

    for first, second in combinations(excerpt.widths, 2):
        if excerpt.widths[first] == excerpt.widths[second]:
            swap = partial(exchanged, excerpt.spans[first], excerpt.spans[second])
            description = f"{first} and {second} exchanged"
            yield Candidate("outputs-swapped", description, partial(swap, "expected"), partial(swap, "bound"))


def short_sums(excerpt: Excerpt) -> Iterator[Candidate]:
    """Sums and scans whose loop stops at the last whole tile."""

    def values(kept: int, only: int | None, rescale: bool, part: Excerpt) -> Array:
        def total(position: int, terms: Array) -> Array:
            if only not in (None, position):
                return terms.sum(axis=-1)
            return terms[:, :kept].sum(axis=-1) * (length / kept if rescale else 1)

        return traced(part, total, lambda _, terms: np.where(np.arange(length) < kept, terms, 0).cumsum(axis=-1)).values

    trace = traced(excerpt)
    lengths = {terms.shape[1] for terms in trace.summed + trace.scanned}
    if len(lengths) != 1:
        return
    (length,) = lengths
    alone = range(len(trace.summed)) if len(trace.summed) > 1 else ()
    # Where the sums hardly matter, their absence is no evidence that a loop never ran.
    is_gross = excerpt.error.max() > np.nanmax(np.abs(excerpt.expected)) / 10
    for kept in sorted(
        {length // tile * tile for tile in tile_sizes()} - {length, length if is_gross else 0}, reverse=True
    ):
        terms = f"only the first {kept} of {length} terms"
        yield Candidate("tail-dropped", f"sums of {terms}", partial(values, kept, None, False))
        # On a single row, some count nearly always gives a mean that fits.
        if kept and trace.summed and excerpt.noun == "rows" and excerpt.lines > 1:
            yield Candidate("tail-dropped", f"means of {terms}", partial(values, kept, None, True))
        for position in alone if kept else ():
            yield Candidate("tail-dropped", f"one sum of {terms}", partial(values, kept, position, False))


def truncation(excerpt: Excerpt) -> list[Cause]:
    """Nearly every result is its value rounded toward zero, whichever way the storage points round."""
    dtype, cast = excerpt.problem.dtype, excerpt.cast_error(excerpt.expected)
    if excerpt.problem.precision.truncates or np.mean(excerpt.error <= 2 * (excerpt.allowed + cast)) < NEARLY_ALL:
        return []
    for stored in (lambda value: value, partial(round_to, fmt=dtype, truncate=True), partial(round_to, fmt=dtype)):
        values, bound = traced(excerpt, stored=stored).values, excerpt.arithmetic_bound
        low, high = (excerpt.rounded(values + shift, truncate=True) for shift in (-bound, bound))
        matched = (low <= excerpt.actual) & (excerpt.actual <= high) | (excerpt.distance(values) == 0)
        # Where rounding to nearest would surely have given another result.
        telling = (low == high) & (low != excerpt.rounded(values))
        if matched.mean() >= 0.997 and matched[excerpt.suspects].mean() >= 0.9 and len(np.unique(values[telling])) >= 4:
            bias = ((np.abs(excerpt.actual) - np.abs(excerpt.expected)) / (2 * cast))[low == high]
            evidence = f"matches rounding toward zero on {excerpt.share_text(matched)}"
            return [Cause("truncating-cast", f"{evidence}; magnitudes are off by {bias.mean():.2f} ULP on average")]
    return []
