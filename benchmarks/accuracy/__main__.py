"""Train five workloads under each recipe, and compare their losses with fp32's.

Runs that the results file already holds are skipped, so the study resumes where it stopped. To
repeat it from nothing, name a new file. It runs on CPUs; requirements.txt lists what it needs.
"""

import argparse
import math
import os
import sys
from pathlib import Path

from benchmarks.accuracy import plan, results, runner, tables
from benchmarks.accuracy.workloads import WORKLOADS

UNFINISHED = 3


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--results", type=Path, default=results.DEFAULT_PATH, metavar="FILE")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--time-limit",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help=f"stop between runs by about then, with exit status {UNFINISHED} if any are left",
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the transformer's loss against bits"
    )
    args = parser.parse_args()
    if args.plot and "transformer" not in args.workloads:
        parser.error("--plot draws the transformer; add it to --workloads")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that the ranks choose gloo
    runs = [run for run in plan.runs() if run.workload in args.workloads]
    if left := runner.run_missing(runs, args.results, args.time_limit):
        print(f"{left} of {len(runs)} runs are left; run this again to go on.")
        return UNFINISHED

    found = results.read(args.results)
    tables.print_baselines(found, args.workloads)
    print("Loss above fp32's, in per cent: mean ± standard deviation over seeds.\n")
    for title, (workload, recipes) in plan.TABLES.items():
        if workload in args.workloads:
            print(f"{title}\n")
            tables.print_recipes(found, workload, recipes)
    if args.plot:
        from benchmarks.accuracy import plot  # only this needs matplotlib

        plot.draw(found, args.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())
