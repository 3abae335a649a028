"""The simulation's long mode. It runs on all cores, and exits with 1 if any case breaks a promise."""

import argparse
import multiprocessing
import sys
import time

from tests.simulation.search import report_on

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("--count", type=int, default=100_000, help="How many cases to draw. Default: 100000.")
    parser.add_argument("--first", type=int, default=0, help="The seed of the first. Default: 0.")
    arguments = parser.parse_args()
    seeds, began, broken = range(arguments.first, arguments.first + arguments.count), time.monotonic(), 0
    with multiprocessing.get_context("spawn").Pool(maxtasksperchild=20) as pool:
        for done, report in enumerate(pool.imap(report_on, seeds, chunksize=100), 1):
            if report:
                broken += 1
                print(report, flush=True)
            if done % 10_000 == 0 or done == len(seeds):
                print(f"{done:,} cases in {time.monotonic() - began:.0f} s, {broken} of them broken.", flush=True)
    sys.exit(1 if broken else 0)
