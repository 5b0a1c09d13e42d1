"""rbc over ublk beside dm-crypt, in a VM whose clock counts instructions, so that runs repeat."""

import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count

from .report import Table, publish, spread
from .rig import PAGE, ROOT, Rig, Skipped, Word, run
from .servers import RBC

# A figure for each stack and workload.
Figures = dict[tuple[str, str], int]
ROW = re.compile(r"^(\w+) (\S+) (\d+)$", re.MULTILINE)

RATES = (
    "read-d1",
    "read-d32",
    "read-1M",
    "write-d32",
    "write-1M",
    "write-flush",
    "append-d32",
    "logs-flush",
    "read-d1-after-restart",
    "cold-read-d1",
    "cold-read-d32",
    "cold-write",
    "pgbench",
)
# What the README repeats.
HEADLINES = {
    "read-d1": "Random 4k reads, one at a time",
    "read-d32": "The same at depth 32, where the backup helps",
    "write-flush": "A 4k write and a flush",
    "logs-flush": "Sixteen logs that flush each write",
    "write-1M": "1M writes",
    "cold-write": "Scattered writes, far beyond the cache",
    "pgbench": "pgbench",
}
INSTRUCTIONS = ("read-4k", "write-4k", "write-flush", "write-1M")
# What `benches/shares` tells apart. All but the last two make the floor.
PARTS = {
    "cipher": "AES-GCM",
    "hash": "SHA-256",
    "kernel": "Kernel",
    "client": "Client",
    "grpc": "gRPC and TLS",
    "copies": "Copies and wipes",
    "own": "rbc's own code",
}
MODELS = {
    "A disk of 0.1 ms with 32 slots": {"DISK_MICROS": 100, "DISK_SLOTS": 32, "DISK_MIB": 0},
    "A disk of 5 ms": {"DISK_MICROS": 5000},
    "A link of 2 ms": {"LINK_MICROS": 2000},
}
EVENTS = {
    "failover": "A failover, after kill -9 of the node and the database",
    "switchover": "A switchover",
    "restart": "A restart",
}


def require_vm() -> None:
    if not run("apt-cache", "pkgnames", "linux-image-6.12-amd64"):
        raise Skipped("its VM needs Debian 12 on x86-64")


def measure(
    rig: Rig, script: str, runs: Sequence[Sequence[str]], model: Mapping[str, int] | None = None
) -> Figures:
    """Starts a VM for each list of arguments. The host's load changes no count, so they overlap."""
    require_vm()
    vm: list[Word] = [ROOT / "tests/vm/run-in-vm", "--count", "--mem", "5120", "--", "env"]
    vm += [f"{name}={value}" for name, value in (model or {}).items()]

    def once(arguments: Sequence[str]) -> str:
        return run(*vm, ROOT / "benches" / script, RBC, *arguments, cwd=rig.folder)

    with ThreadPoolExecutor(min(cpu_count() or 1, 2)) as pool:
        rows = [row for output in pool.map(once, runs) for row in ROW.findall(output)]
    return {(stack, workload): int(figure) for stack, workload, figure in rows}


def rented_disk(rig: Rig) -> str:
    stacks = ("rbc", "integrity", "crypt")
    runs = [(part, stack) for part in ("cold", "hot") for stack in stacks]
    # dm-integrity cannot read what was never written, so it takes no file system here.
    rates = measure(rig, "cloud-disk", [*runs, ("pgbench", "rbc"), ("pgbench", "crypt")])

    def ratio(stack: str, name: str) -> str:
        if (stack, name) == ("integrity", "pgbench"):
            return "Not measured"
        return f"× {rates[stack, name] / rates['crypt', name]:.2f}"

    if rig.options.output == PAGE:
        short = Table("Against dm-crypt, which only encrypts", "rbc", "LUKS with dm-integrity")
        for name, title in HEADLINES.items():
            short.add(title, ratio("rbc", name), ratio("integrity", name))
        publish(ROOT / "README.md", "headlines", str(short))
    table = Table("Workload", "dm-crypt, per second", "With dm-integrity", "rbc")
    for name in RATES:
        table.add(name, f"{rates['crypt', name]:,}", ratio("integrity", name), ratio("rbc", name))
    return str(table)


def other_disks(rig: Rig) -> str:
    names = ("read-d1", "read-d8", "read-d32", "write-flush")
    table = Table("rbc ÷ dm-crypt", *names)
    for title, model in MODELS.items():
        rates = measure(rig, "cloud-disk", [("reads", "rbc"), ("reads", "crypt")], model)
        table.add(title, *(f"{rates['rbc', it] / rates['crypt', it]:.2f}" for it in names))
    return str(table)


def beside_flushes(rig: Rig) -> str:
    stacks = {"crypt": "dm-crypt", "rbc": "rbc, ublk", "loop": "rbc, loop"}
    rates = measure(rig, "cloud-disk", [("mixed", stack) for stack in stacks])
    table = Table("Per second, at depth 1", *stacks.values())
    for name in ("read-alone", "read-beside-flushes", "write-alone", "write-beside-flushes"):
        table.add(name, *(f"{rates[stack, name]:,}" for stack in stacks))
    return str(table)


def instructions(rig: Rig) -> str:
    stacks = ("crypt", "integrity", "loop1", "ublk1")
    counts = measure(rig, "count-instructions", [(stack,) for stack in reversed(stacks)])
    table = Table("Instructions", "dm-crypt", "With dm-integrity", "rbc, loop", "rbc, ublk")
    for name in INSTRUCTIONS:
        table.add(name, *(f"{round(counts[stack, name], -2):,}" for stack in stacks))
    return str(table)


def floors(rig: Rig) -> str:
    """Splits each count by the samples of a second run, which perf itself makes longer."""
    figures = measure(rig, "count-instructions", [("profile",), ("ublk1",)])
    figures |= measure(rig, "cloud-disk", [("pgbench", it) for it in ("profile", "rbc")])
    table = Table("Thousands of instructions", *PARTS.values(), "Floor")

    def add(name: str, total: float, idle: int = 0) -> None:
        samples = [figures["profile", f"{name}/{part}"] for part in PARTS]
        parts = [total * it / (sum(samples) + idle) for it in samples]
        table.add(name, *(f"{it / 1000:,.1f}" for it in (*parts, sum(parts[:-2]))))

    for name in INSTRUCTIONS:
        add(name, figures["ublk1", name])
    # The processor has 10^9 instructions a second.
    add("pgbench", 1e9 / figures["rbc", "pgbench"], figures["profile", "pgbench/idle"])
    return str(table)


def gaps(rig: Rig) -> str:
    require_vm()
    package = run(ROOT / "scripts/package", RBC, rig.folder).splitlines()[-1]
    test = ROOT / "tests/vm/succession-test", package, rig.options.rounds
    printed = run(ROOT / "tests/vm/run-in-vm", "--count", "--", *test, cwd=rig.folder)
    table = Table("Event", "Gap, s")
    for event, title in EVENTS.items():
        seconds = re.findall(rf"^{event} (\S+) s$", printed, re.MULTILINE)
        table.add(title, spread([float(it) for it in seconds]))
    return str(table)
