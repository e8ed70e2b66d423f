"""Count false alarms of `auto` on sound kernels: python -m scripts.false_alarms [--seeds N] [--first SEED]"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor

from opbench import ops
from opbench.arrays import blocks
from tests.stress import MILLION, stress_runs


def run(job):
    with blocks.using_threads(1):
        return stress_runs(*job)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=300, help="inputs for each operator")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--op", action="append", help="only this operator")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.seeds)
    jobs = [
        (op, seed, MILLION if seed % 30 == 29 else None) for op in options.op or ops.builtin_names() for seed in seeds
    ]
    with ProcessPoolExecutor(blocks.usable_cores()) as pool:
        results = list(pool.map(run, jobs, chunksize=4))
    runs = [each for result in results for each in result]
    alarms = [(label, used) for label, used in runs if used > 1]
    for label, used in alarms:
        print(f"{used:8.2f} {label}")
    longest = sum(len(result) for job, result in zip(jobs, results, strict=True) if job[2])
    print(f"{len(alarms)} false alarms in {len(runs)} runs, {longest} of them on an axis of a million")
    return bool(alarms)


if __name__ == "__main__":
    sys.exit(main())
