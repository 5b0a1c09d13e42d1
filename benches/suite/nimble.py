"""A Nimble ledger: three endorser processes, and a file store on the backups' tmpfs."""

import socket
import time
from statistics import median

from .report import Table, spread, whole
from .rig import Rig, bench_program, busy_seconds, run, wait_until
from .servers import RBC

PORT = 7500
LEDGERS = 100_000
CLIENTS = 32


def nimble(rig: Rig) -> str:
    options, store, key = rig.options, rig.backups / "store", rig.folder / "operator.key"
    program = bench_program("rbc-nimble", "load")
    endorsers = _endorsers(rig)
    printed = run(RBC, "ledger", "init", f"--store=file:{store}", "--key", key, *endorsers)
    url = next(line for line in printed.splitlines() if line.startswith("nimble://"))
    identity = url.split("/")[2]

    def load(work: str, clients: int, amount: float) -> tuple[float, float, float, float]:
        """Requests per second and per CPU second, and the median and 90th percentile in ms."""
        before = busy_seconds()
        output = run(program, identity, store, work, clients, int(amount))
        requests, seconds, middle, high = map(float, output.split())
        return requests / seconds, requests / (busy_seconds() - before), middle / 1e3, high / 1e3

    table = Table("", "Clients", "Per second", "Per core-second", "Median, ms", "p90, ms")
    for work in ("append", "read"):
        for clients in (1, CLIENTS):
            rounds = [load(work, clients, options.seconds) for _ in range(options.rounds)]
            rates, per_core, middles, highs = zip(*rounds, strict=True)
            figures = whole(rates), whole(per_core), spread(middles), f"{median(highs):.2f}"
            table.add(work.capitalize(), str(clients), *figures)

    def replace() -> float:
        recruits, began = _endorsers(rig), time.monotonic()
        run(RBC, "ledger", "replace", "--ledger", url, "--key", key, *recruits)
        return time.monotonic() - began

    load("create", CLIENTS, LEDGERS)
    seconds = [replace() for _ in range(options.rounds)]
    load("read", 1, 1)
    times = Table("", "Measured")
    name = f"Seconds for `rbc ledger replace` to three new processes, {LEDGERS:,} ledgers"
    times.add(name, spread(seconds))
    return f"{table}\n\n{times}"


def _endorsers(rig: Rig) -> list[str]:
    """Starts three, and returns the options that name them."""
    hosts = [rig.address() for _ in range(3)]
    for host in hosts:
        rig.spawn(RBC, "endorser", "--listen", f"{host}:{PORT}")
    wait_until("the endorsers listen", lambda: all(map(_listens, hosts)))
    return ["--vouch", *(f"--endorser={host}:{PORT}" for host in hosts)]


def _listens(host: str) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, PORT)) == 0
