"""What one write costs the disk, under rbc with ublk and under dm-crypt with dm-integrity.

It counts and does not time, so it runs in the emulated VM, whose kernel has both.
"""

import json

from .emulated import require_vm
from .report import Table
from .rig import MIB, ROOT, Rig, run
from .servers import RBC

GUEST = ROOT / "benches/count-disk-operations"
# Columns of /sys/block/*/stat.
READS, WRITES, SECTORS_WRITTEN, FLUSHES = 0, 4, 6, 15


def device_mapper(rig: Rig) -> str:
    require_vm()
    disks = [word for _ in range(2) for word in ("--disk", str(rig.file(rig.folder, 400 * MIB)))]
    run(ROOT / "tests/vm/run-in-vm", *disks, "--", GUEST, RBC, cwd=rig.folder)
    table = Table("Per request", "On", "Reads", "Writes", "Flushes", "Bytes written per byte")
    for line in (rig.folder / "counts").read_text().splitlines():
        count = json.loads(line)
        before, after = (map(int, count[key].split()) for key in ("before", "after"))
        each = [(b - a) / count["requests"] for a, b in zip(before, after, strict=True)]
        table.add(
            count["workload"],
            count["stack"],
            *(f"{each[column]:.2f}" for column in (READS, WRITES, FLUSHES)),
            f"{each[SECTORS_WRITTEN] * 512 / count['bytes']:.2f}",
        )
    return str(table)
