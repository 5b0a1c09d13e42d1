"""Runs sections of the benchmark, and writes their figures into the performance page."""

import argparse
import os
import platform
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from . import (
    applications,
    blocks,
    bucket,
    curves,
    device_mapper,
    emulated,
    lcm,
    nimble,
    recovery,
    settings,
    snapshots,
)
from .report import publish, published
from .rig import MIB, PAGE, BenchError, Options, Rig, Skipped, run

SECTIONS: dict[str, Callable[[Rig], str]] = {
    "rented-disk": emulated.rented_disk,
    "other-disks": emulated.other_disks,
    "beside-flushes": emulated.beside_flushes,
    "instructions": emulated.instructions,
    "floors": emulated.floors,
    "gaps": emulated.gaps,
    "throughput": blocks.throughput,
    "curves": curves.curves,
    "latency": blocks.latency,
    "amplification": blocks.amplification,
    "applications": applications.applications,
    "repair": recovery.repair,
    "snapshots": snapshots.snapshots,
    "settings": settings.settings,
    "caches": settings.caches,
    "device-mapper": device_mapper.device_mapper,
    "bucket": bucket.bucket,
    "nimble": nimble.nimble,
    "lcm": lcm.lcm,
    "crash": recovery.crash,
}


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def blank_disk(text: str) -> Path:
    device = Path(text).resolve()
    if not device.is_block_device():
        raise argparse.ArgumentTypeError(f"{text} is not a block device; for files, use --dir")
    # Partition tables, file systems and rbc all mark one end. The benchmark leaves both alone.
    with device.open("rb") as disk:
        for whence, offset in ((os.SEEK_SET, 0), (os.SEEK_END, -MIB)):
            disk.seek(offset, whence)
            if any(disk.read(MIB)):
                raise argparse.ArgumentTypeError(f"{text} is not blank; zero a MiB at each end")
    return device


def parse() -> tuple[list[str], Options]:
    parser = argparse.ArgumentParser(prog="make bench ARGS=...", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)")
    add("--rounds", type=positive, default=3, help="turns for each server (default: 3)")
    add("--seconds", type=positive, default=4, help="the length of a fio run (default: 4)")
    add("--mib", type=positive, default=1024, help="the size of a volume (default: 1024)")
    add("--via", choices=["ublk", "loop"], help="serve rbc as this kernel device throughout")
    add("--dir", type=Path, default="/var/tmp", help="where files go (default: /var/tmp)")
    add("--backup-dir", type=Path, default="/dev/shm", help="the same for backups (/dev/shm)")
    add("--disk", type=blank_disk, help="a blank disk for primaries and peers; it is overwritten")
    add("--backup-disk", type=blank_disk, help="the same for backups")
    add("--baseline", type=Path, help="another rbc binary, for `throughput` to compare with")
    add("--output", type=Path, default=PAGE, help="the page to update")
    given = parser.parse_args()
    if unknown := set(given.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}; choose from {', '.join(SECTIONS)}")
    if given.disk and given.disk == given.backup_disk:
        parser.error("--disk and --backup-disk must differ")
    return given.sections or list(SECTIONS), Options(
        given.rounds, given.seconds, given.mib * MIB, given.via, given.dir.resolve(),
        given.backup_dir.resolve(), given.disk, given.backup_disk, given.output.resolve(),
        given.baseline,
    )  # fmt: skip


def conditions(options: Options) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    disks = "a block device" if options.disk else "files"
    file_system = run("stat", "--file-system", "--format=%T", options.backup_folder).strip()
    backups = "a block device" if options.backup_disk else file_system
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), "
        f"Linux {platform.release().split('-')[0]}; disks on {disks}, backups on {backups}; "
        f"volumes of {options.size // MIB} MiB; {options.rounds} rounds of {options.seconds} s"
        + (f"; rbc through {options.via}." if options.via else ".")
    )


def main() -> None:
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    sections, options = parse()
    page, these = options.output, conditions(options)
    untimed = (emulated.__name__, device_mapper.__name__)
    timed = {name for name, section in SECTIONS.items() if section.__module__ not in untimed}
    if timed <= set(sections) or not published(page, "conditions"):
        publish(page, "conditions", these)
    other = "" if published(page, "conditions") == these else f"\n\nMeasured with {these}"
    failed = []
    for name in sections:
        note = other if name in timed else ""
        print(f"\n{name}", file=sys.stderr)
        with Rig(options) as rig:
            try:
                publish(page, name, SECTIONS[name](rig) + note)
            except Skipped as reason:
                print(f"skipped: {reason}", file=sys.stderr)
                publish(page, name, f"Skipped: {reason}.")
            except BenchError as error:
                print(f"failed: {error}", file=sys.stderr)
                publish(page, name, "Its last run failed.")
                failed.append(name)
    if failed:
        raise BenchError(f"these sections failed: {', '.join(failed)}")


try:
    main()
except (BenchError, OSError) as error:
    sys.exit(f"bench: {error}")
except KeyboardInterrupt:
    sys.exit("bench: interrupted")
