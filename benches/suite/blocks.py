"""fio on rbc and on its peers."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median

from . import fio, servers
from .fio import Result, Workload
from .report import Table, in_turns, ratios, spread, whole
from .rig import GIB, Rig, need_root, process_figure
from .servers import Export, Setup, Volume

MEMORY = 'rbc, `commit = "memory"`'
WORKLOADS = (
    fio.READ_1,
    fio.READ_32,
    fio.WRITE_1,
    fio.WRITE_32,
    fio.FLUSH,
    fio.BULK_READ,
    fio.BULK_WRITE,
)


def contenders(rig: Rig, volume: Volume) -> dict[str, Export]:
    """Each with every block written."""
    exports = {
        "rbc": volume.open(),
        "nbdkit": servers.nbdkit(rig, volume.size),
        "qemu-nbd": servers.qemu_nbd(rig, volume.size),
        "LUKS": servers.luks(rig, volume.size),
        "Bare disk": servers.bare(rig, volume.size),
    }
    if baseline := rig.options.baseline:
        setup = Setup(program=baseline.resolve())
        exports["Baseline"] = Volume(rig, volume.size, rig.options.via, setup).open()
    for export in exports.values():
        fio.fill(export)
    return exports


def compete(rig: Rig, exports: Mapping[str, Export], workload: Workload) -> dict[str, list[Result]]:
    seconds = rig.options.seconds
    return in_turns(rig.options.rounds, exports, lambda at: fio.measure(at, workload, seconds))


def rates(results: list[Result]) -> list[float]:
    return [result.per_second for result in results]


def throughput(rig: Rig) -> str:
    size, via = rig.options.size, rig.options.via
    volume, in_memory = Volume(rig, size, via), Volume(rig, size, via, Setup(commit="memory"))
    exports, memory = contenders(rig, volume), in_memory.open()
    fio.fill(memory)
    speed = Table("Requests per second", *exports, "× unprotected", "× LUKS")
    cost = Table("CPU seconds per GiB", *exports, "Cores busy with rbc")
    for workload in WORKLOADS:
        extra = {MEMORY: memory} if workload == fio.FLUSH else {}
        results = compete(rig, exports | extra, workload)
        is_small_write = workload.block == 4096 and "write" in workload.pattern
        peers = ["qemu-nbd", "nbdkit"] if is_small_write else ["qemu-nbd"]
        # A kernel device has no socket to pay for, so it is held to the disk itself.
        rivals = ["Bare disk"] if via else peers
        unprotected = max((rates(results[rival]) for rival in rivals), key=median)
        for ours in ["rbc", *extra]:
            name = workload.name + ours.removeprefix("rbc")
            row = [results[ours], *(results[peer] for peer in list(exports)[1:])]
            ratio = ratios(rates(row[0]), unprotected)
            speed.add(
                name,
                *(whole(rates(each)) for each in row),
                spread(ratio),
                spread(ratios(rates(row[0]), rates(results["LUKS"]))),
            )
            cost.add(
                name,
                *(f"{median(run.cpu_seconds_per_gib for run in each):.1f}" for each in row),
                f"{median(run.busy_cores for run in row[0]):.1f}",
            )
    volume.check()
    in_memory.check()
    return f"{speed}\n\n{cost}"


def latency(rig: Rig) -> str:
    """Random 4k writes that arrive at random times, at half of each server's own peak."""
    options = rig.options
    volume = Volume(rig, options.size, options.via)
    rbc, nbdkit = volume.open(), servers.nbdkit(rig, options.size)
    disk = servers.bare(rig, options.size)
    for export in (rbc, nbdkit, disk):
        fio.fill(export)

    def at_half_load(export: Export, neighbour: Export | None = None) -> Result:
        half = round(fio.measure(export, fio.WRITE_32, options.seconds).per_second / 2)
        paced = replace(fio.WRITE_32, extra=(f"--rate_iops={half}", "--rate_process=poisson"))
        with ThreadPoolExecutor() as beside:
            noise = beside.submit(_write_back, neighbour, half, 2 * options.seconds)
            result = fio.measure(export, paced, 2 * options.seconds)
            noise.result()
        return result

    # nbdkit leaves the disk idle until the final flush. The last row shows what a busy one costs.
    cases = {
        "rbc": (rbc, None),
        "nbdkit": (nbdkit, None),
        "nbdkit, while another process writes to the disk": (nbdkit, disk),
    }
    table = Table("", "Writes per second", "Median, µs", "p99.9, µs", "p99.9 ÷ median")
    for name, runs in in_turns(options.rounds, cases, lambda case: at_half_load(*case)).items():
        tails, medians = [run.p999_us for run in runs], [run.median_us for run in runs]
        ratio = ratios(tails, medians)
        table.add(name, whole(rates(runs)), whole(medians), whole(tails), spread(ratio, 1))
    volume.check()
    return str(table)


def _write_back(disk: Export | None, per_second: int, seconds: float) -> None:
    """Loads a disk as rbc would: with random writes, and now and then a flush."""
    paced = (f"--rate_iops={per_second}", "--fdatasync=128")
    if disk:
        fio.measure(disk, replace(fio.WRITE_32, extra=paced), seconds)


def amplification(rig: Rig) -> str:
    """The kernel's count of what the primary wrote. Each run passes several checkpoints."""
    need_root("it reads a node's counters")
    volume = Volume(rig, rig.options.size, rig.options.via)
    export, total = volume.open(), 4 * GIB
    fio.fill(export)
    factors = []
    for _ in range(rig.options.rounds):
        before = process_figure(volume.processes[0], "io", "write_bytes")
        result = fio.measure(export, replace(fio.BULK_WRITE, extra=(f"--io_size={total}",)), None)
        written = process_figure(volume.processes[0], "io", "write_bytes") - before
        factors.append(written / (result.requests * fio.BULK_WRITE.block))
    volume.check()
    table = Table("", "Measured")
    table.add("Bytes written to disk per byte of bulk data", spread(factors, 3))
    return str(table)
