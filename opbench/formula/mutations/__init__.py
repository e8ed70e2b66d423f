"""Wrong formulas, made by changing a graph. They are the planted faults, and the candidates for a failure's cause."""

from collections.abc import Iterator

from opbench.formula.graph import Graph
from opbench.formula.mutations import arrangement, constants, functions, narrowing, sums
from opbench.formula.mutations.sites import Mutation, Sites
from opbench.formula.operator import Problem

# Where two fit a failure equally well, the earlier is named.
_KINDS = (
    constants.epsilons,
    constants.choices,
    sums.counts,
    narrowing.squares,
    narrowing.accumulators,
    sums.one_pass_variances,
    sums.paddings,
    sums.scans,
    sums.missing_rescales,
    functions.overflows,
    functions.gelus,
    arrangement.exchanges,
    arrangement.masks,
    arrangement.head_mappings,
    arrangement.missing_terms,
    arrangement.missing_parts,
    constants.ignored_attributes,
    sums.uncounted,
    narrowing.casts,
    narrowing.operands,
    narrowing.intermediates,
    functions.approximations,
    constants.numbers,
)


def mutations(problem: Problem, graph: Graph) -> Iterator[Mutation]:
    """The first of each fault that may be planted is the one that is."""
    sites = Sites(problem, graph)
    for kind in _KINDS:
        yield from kind(sites)
