"""Getting back to protected: after a crash, by a scrub and by a copy."""

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from signal import SIGKILL, SIGTERM
from statistics import median

from . import fio, link, servers
from .report import Table, in_turns, ratios, spread, whole
from .rig import GIB, KIB, MIB, TIB, BenchError, Rig, process_figure, run, wait_until
from .servers import Export, Setup, Volume

SCATTERED_BLOCKS = 150_000
UNTHROTTLED = Setup(settings={"scrub_rate": "0", "catch_up_rate": "0"})


@dataclass(frozen=True)
class Crash:
    seconds: float
    peak_mib: float


def crash(rig: Rig) -> str:
    def once(size: int) -> Crash:
        with Rig(rig.options) as own:
            volume = Volume(own, size, None, Setup(sparse=True))
            # Deleting so scattered a file keeps the disk busy for minutes, so that comes last.
            (rig.folder / rig.name("kept")).hardlink_to(volume.disks[0])
            return _crash(volume)

    runs = in_turns(rig.options.rounds, {"small": 100 * GIB, "large": TIB}, once)
    small, large = ([run.seconds for run in each] for each in runs.values())
    growth, peak = ratios(large, small), [max(run.peak_mib for run in runs["large"])]
    table = Table("", "Measured")
    table.add("Seconds to the first I/O, 100 GiB", spread(small))
    table.add("Seconds to the first I/O, 1 TiB", spread(large))
    table.add("1 TiB ÷ 100 GiB", spread(growth))
    table.add("Most memory of any node at 1 TiB, MiB", whole(peak))
    return str(table)


def _crash(volume: Volume) -> Crash:
    def peak_mib(node: int) -> float:
        return process_figure(volume.processes[node], "status", "VmHWM") * KIB / MIB

    export = volume.open()
    scatter = replace(fio.WRITE_32, extra=(f"--number_ios={SCATTERED_BLOCKS}", "--norandommap"))
    fio.measure(export, scatter, None)
    # The last write before the crash is the first read after it.
    run("qemu-io", "-f", "raw", "-c", "write -P 7 0 4k", "-c", "flush", export.uri)
    volume.check()
    before, began = peak_mib(0), time.monotonic()
    volume.end(0, SIGKILL)
    volume.start(0)
    wait_until("the primary serves again", lambda: _listens(export), pause=0.005)
    run("qemu-io", "-f", "raw", "-c", "read -P 7 0 4k", export.uri)
    took = time.monotonic() - began
    volume.wait_until_protected()
    return Crash(took, max(before, peak_mib(0), peak_mib(1)))


def _listens(export: Export) -> bool:
    with socket.socket(socket.AF_UNIX) as client:
        return client.connect_ex(str(export.path)) == 0


def repair(rig: Rig) -> str:
    options = rig.options
    volume = Volume(rig, 4 * options.size, None, UNTHROTTLED)
    disk = servers.bare(rig, volume.size)
    fio.fill(volume.open())
    fio.fill(disk)

    def scrub() -> float:
        began = time.monotonic()
        run(*volume.command(0, "scrub"))
        return volume.size / (time.monotonic() - began)

    parts: dict[str, Callable[[], float]] = {
        "disk": lambda: fio.measure(disk, fio.BULK_READ, None).per_second * fio.BULK_READ.block,
        "link": lambda: link.tls_bytes_per_second(rig, options.seconds / 2),
        "Scrub": scrub,
        "Copy to a blank backup": lambda: _copy(volume),
    }
    speeds = in_turns(options.rounds, parts, lambda measure: measure() / MIB)
    limits = [speeds.pop("disk"), speeds.pop("link")]
    table = Table("", "MiB/s", "× the slower of disk and link")
    table.add("Reading the bare disk", whole(limits[0]), "")
    table.add("A TLS stream on loopback", whole(limits[1]), "")
    for name, speed in speeds.items():
        ratio = ratios(speed, min(limits, key=median))
        table.add(name, whole(speed), spread(ratio))
    return str(table)


def _copy(volume: Volume) -> float:
    """From the start of a backup that has lost its superblocks until it is a member."""
    volume.end(1, SIGTERM)
    with volume.disks[1].open("r+b") as disk:
        for end in (0, volume.disk_size - MIB):
            disk.seek(end)
            disk.write(bytes(MIB))
    wait_until("the backup has left", lambda: volume.status().get("anchored") is True)
    began = time.monotonic()
    volume.start(1)
    wait_until("the backup is a member", lambda: volume.status().get("anchored") is False)
    took = time.monotonic() - began
    volume.wait_until_protected()
    if (copied := volume.status(1)["copied_blocks"]) != volume.size // (4 * KIB):
        raise BenchError(f"the backup copied {copied} blocks, which is not the whole volume")
    return volume.size / took
