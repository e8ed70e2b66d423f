"""Timing whole processes: interleaved, medians, with peak memory."""

import os
import statistics
import subprocess
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    seconds: float
    # Of the largest process, where there are several.
    megabytes: float


def run_once(command, exit_code=0):
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != exit_code:
        raise SystemExit(f"exit code {process.returncode}: {' '.join(map(str, command))}")
    return Cost(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6)


def measure(commands, rounds, failing=()):
    """The median cost of each named command. Rounds interleave them, so that a slow moment hits all alike."""
    costs = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            costs[name].append(run_once(command, int(name in failing)))
    return {
        name: Cost(statistics.median(each.seconds for each in runs), max(each.megabytes for each in runs))
        for name, runs in costs.items()
    }
