"""Throughput against latency, as the queue deepens."""

from dataclasses import replace

import matplotlib
from matplotlib.figure import Figure

from . import fio
from .blocks import contenders
from .fio import Result, Workload
from .report import in_turns
from .rig import Rig
from .servers import Volume

DEPTHS = (1, 2, 4, 8, 16, 32, 64)
PLOTS = {"read": fio.READ_1, "write": fio.WRITE_1}


def curves(rig: Rig) -> str:
    options = rig.options
    volume = Volume(rig, options.size, options.via)
    exports = contenders(rig, volume)

    def at(workload: Workload) -> dict[str, list[Result]]:
        return in_turns(1, exports, lambda to: fio.measure(to, workload, options.seconds / 2))

    links = []
    for verb, workload in PLOTS.items():
        points = [at(replace(workload, depth=depth)) for depth in DEPTHS]
        volume.check()
        title = f"4k random {verb}, at depths {DEPTHS[0]} to {DEPTHS[-1]}"
        path = options.output.with_name(f"{options.output.stem}-{verb}.svg")
        figure = plot(title, {name: [point[name][0] for point in points] for name in exports})
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rbc"}):
            figure.savefig(path, metadata={"Date": None, "Creator": None})
        links.append(f"![{title}]({path.name})")
    return "\n".join(links)


def plot(title: str, lines: dict[str, list[Result]]) -> Figure:
    figure = Figure(figsize=(5, 3.4), layout="constrained")
    axes = figure.subplots()
    for (name, results), marker in zip(lines.items(), "os^Dxv", strict=False):
        thousands = [result.per_second / 1000 for result in results]
        axes.plot(thousands, [result.mean_us for result in results], marker=marker, label=name)
    axes.set(title=title, xlabel="Thousands of requests per second", ylabel="Mean latency, µs")
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend()
    return figure
