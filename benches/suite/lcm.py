"""The key-value example with LCM, against the same server with encryption alone."""

from functools import partial
from pathlib import Path

from .report import Table, in_turns, ratios, spread, whole
from .rig import Rig, bench_program, run

MODES = {mode: mode for mode in ("lcm", "plain", "lazy")}


def lcm(rig: Rig) -> str:
    program = bench_program("rbc-lcm", "kv_load")

    def once(folder: Path, clients: int, mode: str) -> float:
        return float(run(program, folder, mode, clients, max(int(rig.options.seconds) // 4, 1)))

    table = Table("State on", "Clients", "LCM, per second", "× plain", "× lazy")
    for place, folder in (("The disk", rig.folder), ("tmpfs", rig.backups)):
        for clients in (1, 8, 32):
            # Many short rounds, because the differences are small beside the machine's noise.
            rates = in_turns(3 * rig.options.rounds, MODES, partial(once, folder, clients))
            plain, lazy = (ratios(rates["lcm"], rates[mode]) for mode in ("plain", "lazy"))
            figures = whole(rates["lcm"]), spread(plain), spread(lazy)
            table.add(place, str(clients), *figures)
    return str(table)
