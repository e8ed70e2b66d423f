"""Limits on a run as a whole, and what a shard's report carries so that they hold across shards."""

from dataclasses import dataclass, field

from opbench.judge.results import Report


@dataclass(frozen=True)
class Limits:
    strict: bool = False
    max_skips: int | None = None

    def violations(self, report: Report) -> tuple[str, ...]:
        found = []
        skips = report.summary["skip"]
        if self.max_skips is not None and skips > self.max_skips:
            found.append(f"--max-skips {self.max_skips}: {skips} {'case was' if skips == 1 else 'cases were'} skipped")
        warnings = len(report.warnings) + sum(len(case.warnings) for case in report.cases)
        if self.strict and warnings:
            found.append(f"--strict: {warnings} warning{'s' * (warnings != 1)}")
        return tuple(found)


@dataclass(frozen=True)
class Split:
    """How one shard fits into the whole run."""

    # A hash of the ids that all shards together select.
    selection: str = ""
    # Where each of the shard's cases stands among those.
    positions: tuple[int, ...] = ()
    limits: Limits = field(default_factory=Limits)


@dataclass(frozen=True)
class ShardReport(Report):
    split: Split = field(default_factory=Split)
