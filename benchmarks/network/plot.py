"""Draw a saved sweep: python -m benchmarks.network.plot SWEEP.json OUT.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.network.rivals import BF16, FP16, FP32, WORKLOADS


def plot(sweep, out):
    figure = Figure(figsize=(13, 2.5 * len(sweep) + 0.5), layout="constrained")
    grid = figure.subplots(len(sweep), len(WORKLOADS), sharex=True, sharey=True, squeeze=False)
    for row, link in zip(grid, sorted(sweep, key=lambda g: float(g) or 1e9), strict=True):
        row[0].set_ylabel(f"{link} Gbit/s" if float(link) else "no limit")
        for axes, workload in zip(row, WORKLOADS, strict=True):
            times = sweep[link].get(workload, {})
            sizes = sorted(times, key=int)
            for name in [n for n in next(iter(times.values()), ()) if n not in (FP32, FP16)]:
                speed_up = [times[size][FP32] / times[size][name] for size in sizes]
                style = {"color": "grey", "linestyle": "--"} if name == BF16 else {}
                axes.plot(list(map(int, sizes)), speed_up, marker=".", label=name, **style)
            axes.axhline(1, color="black", linewidth=0.8)
            axes.set(xscale="log", yscale="log")
            axes.set_xticks([4, 1024, 262144], ["4 KiB", "1 MiB", "256 MiB"])
            axes.set_yticks([0.25, 0.5, 1, 2, 4, 8, 16], ["1/4", "1/2", "1", "2", "4", "8", "16"])
            axes.minorticks_off()
            axes.grid(alpha=0.3)
    for axes, workload in zip(grid[0], WORKLOADS, strict=True):
        axes.set_title(workload)
    grid[0][0].legend()
    figure.supylabel("times as fast as torch in fp32")
    figure.supxlabel("size of the fp32 tensor or model")
    figure.savefig(out, dpi=90)


if __name__ == "__main__":
    plot(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
