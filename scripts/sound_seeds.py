"""Every sound test kernel on `core`, and on the cases of the test formulas, over many seeds.

Run as `python -m scripts.sound_seeds`. It exits with 1 if `auto` fails any of them.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache

from opbench.arrays import blocks
from tests.trials import OPS, cases_of, false_alarms

loaded = cache(cases_of)


def run(job):
    op, seed = job
    with blocks.using_threads(1):
        return false_alarms(loaded(op), seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--op", action="append", choices=OPS, help="only this operator")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=50, help="how many seeds")
    parser.add_argument("-j", "--jobs", type=int, default=blocks.usable_cores(), help="how many processes")
    options = parser.parse_args()
    jobs = [(op, seed) for seed in range(options.first, options.first + options.seeds) for op in options.op or OPS]
    runs = alarms = 0
    with ProcessPoolExecutor(options.jobs) as pool:
        for (_, seed), (count, failed) in zip(jobs, pool.map(run, jobs), strict=True):
            runs, alarms = runs + count, alarms + len(failed)
            for case, kernel in failed:
                print(f"false alarm: {case} {kernel} seed {seed}", flush=True)
    print(f"{alarms} false alarms in {runs:,} runs over {options.seeds} seeds")
    return bool(alarms)


if __name__ == "__main__":
    sys.exit(main())
