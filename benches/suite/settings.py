"""rbc against itself: other numbers of backups, commit modes, links and caches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from signal import SIGTERM

from . import fio, link
from .blocks import compete, rates
from .fio import Workload
from .report import Table, ratios, spread, whole
from .rig import GIB, KIB, Rig
from .servers import PORT, Export, Setup, Volume

SETUPS = {
    "Default": Setup(),
    "`f = 0`": Setup(f=0),
    "`f = 2`": Setup(f=2),
    '`commit = "memory"`': Setup(commit="memory"),
    '`commit = "ledger"`': Setup(commit="ledger"),
}
ONE_WAY_DELAY = 0.0003

# This volume's leaves take 128 MiB, the level above them 1 MiB, and the rest four pages.
TREE_SIZE = 16 * GIB
CACHES = {"L = 0": "160M", "L = 1": "1400K", "L = 2": "64K"}
LEAF_PAGE_SPAN = 512 * KIB


def settings(rig: Rig) -> str:
    size, via = rig.options.size, rig.options.via
    volumes = {name: Volume(rig, size, via, setup) for name, setup in SETUPS.items()}
    volumes[f"{ONE_WAY_DELAY * 1000:g} ms of delay each way"] = _distant(rig)
    exports = {name: volume.open() for name, volume in volumes.items()}
    for export in exports.values():
        fio.fill(export)
    table = _compare(rig, exports, [fio.WRITE_32, fio.FLUSH, fio.BULK_WRITE])
    for volume in volumes.values():
        volume.check()
    return table


def caches(rig: Rig) -> str:
    """Uses one block under each leaf page, so that the whole tree is in play."""
    volumes = {
        f'{level}, `cache = "{size}"`': Volume(
            rig, TREE_SIZE, rig.options.via, Setup(settings={"cache": size}, sparse=True)
        )
        for level, size in CACHES.items()
    }
    exports = {name: volume.open() for name, volume in volumes.items()}
    each_page = (f"--number_ios={TREE_SIZE // LEAF_PAGE_SPAN}",)
    stride = replace(fio.WRITE_32, pattern=f"write:{LEAF_PAGE_SPAN - 4 * KIB}", extra=each_page)
    for export in exports.values():
        fio.measure(export, stride, None)
    aligned = (f"--blockalign={LEAF_PAGE_SPAN}", "--norandommap")
    # A restart checkpoints, and the reads come first, so that they find every leaf in the tree.
    for name, volume in volumes.items():
        volume.end(0, SIGTERM)
        exports[name] = volume.open()
    workloads = [replace(each, extra=aligned) for each in (fio.READ_1, fio.READ_32, fio.WRITE_32)]
    table = _compare(rig, exports, workloads)
    for volume in volumes.values():
        volume.check()
    return table


def _distant(rig: Rig) -> Volume:
    """A volume whose backup listens behind a relay."""
    volume = Volume(rig, rig.options.size, rig.options.via)
    host, config = volume.hosts[1], volume.config.with_suffix(".backup")
    link.relay(rig, (host, PORT), (host, PORT + 1), ONE_WAY_DELAY)
    config.write_text(f'{volume.config.read_text()}listen = "{host}:{PORT + 1}"\n')
    volume.start(1, config)
    return volume


def _compare(rig: Rig, exports: Mapping[str, Export], workloads: Sequence[Workload]) -> str:
    """The first export's row has its requests per second, and the others their ratios to it."""
    results = [compete(rig, exports, workload) for workload in workloads]
    first, *others = exports
    table = Table("", *(workload.name for workload in workloads))
    table.add(first, *(f"{whole(rates(result[first]))} a second" for result in results))
    for name in others:
        cells = (ratios(rates(result[name]), rates(result[first])) for result in results)
        table.add(name, *(f"× {spread(cell)}" for cell in cells))
    return str(table)
