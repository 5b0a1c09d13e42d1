"""Programs on a file system, over rbc, over nbdfuse and nbdkit, and on the bare disk."""

import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from . import files, fio, servers
from .report import Table, in_turns, ratios, spread, whole
from .rig import ROOT, BenchError, Rig, Word, need_root, run, wait_until
from .servers import Export, Volume

HDFS_CLASS_PATH = f"{ROOT}/benches/hdfs:{ROOT}/target/tools/hdfs/*"
HDFS_FILES = 20_000
PGBENCH_SCALE = 10
PGBENCH_CLIENTS = 8

# Runs in an empty folder for about that many seconds, and returns operations per second.
Program = Callable[[Path, float], float]


def applications(rig: Rig) -> str:
    need_root("it mounts file systems")
    options = rig.options
    volume = Volume(rig, options.size, options.via or "loop")
    devices = {
        "rbc": volume.open().path,
        "nbdkit": _loop(rig, _nbdfuse(rig, servers.nbdkit(rig, options.size))),
        "Bare disk": _loop(rig, rig.disk(options.size)),
    }
    for device in devices.values():
        fio.fill(Export(device, options.size, is_nbd=False))
    table = Table("Operations per second", *devices, "× nbdkit", "× bare")

    def add(name: str, file_system: str, program: Program) -> None:
        def once(device: Path) -> float:
            with ExitStack() as stack:
                return program(_mount(rig, stack, device, file_system), 2 * options.seconds)

        rates = in_turns(options.rounds, devices, once)
        ratio = ratios(rates["rbc"], rates["nbdkit"])
        table.add(
            f"{name}, {file_system}",
            *map(whole, rates.values()),
            spread(ratio),
            spread(ratios(rates["rbc"], rates["Bare disk"])),
        )

    add("pgbench", "ext4", _pgbench)
    add("Varmail", "ext4", files.varmail)
    add("Varmail", "xfs", files.varmail)
    add("Webserver", "ext4", files.webserver)
    add("HDFS create", "ext4", _name_node)
    volume.check()
    return str(table)


def _nbdfuse(rig: Rig, export: Export) -> Path:
    folder, ready = rig.folder / rig.name("fuse"), rig.folder / rig.name("pid")
    folder.mkdir()
    rig.spawn("nbdfuse", "--pidfile", ready, folder / "nbd", "--unix", export.path)
    wait_until("nbdfuse has mounted", ready.exists)
    rig.callback(run, "umount", "--lazy", folder)
    return folder / "nbd"


def _loop(rig: Rig, file: Path) -> Path:
    """With the options that rbc gives its own loop device."""
    if file.is_block_device():
        return file
    options = ("--find", "--show", "--direct-io=on", "--sector-size=4096")
    device = Path(run("losetup", *options, file).strip())
    rig.callback(run, "losetup", "--detach", device)
    return device


def _mount(rig: Rig, stack: ExitStack, device: Path, file_system: str) -> Path:
    """A new file system. Discarding would turn written blocks into holes."""
    options = {"ext4": ("-F", "-E", "nodiscard,lazy_itable_init=0"), "xfs": ("-f", "-K")}
    run(f"mkfs.{file_system}", *options[file_system], device)
    folder = Path(tempfile.mkdtemp(dir=rig.folder))
    run("mount", "-t", file_system, device, folder)
    stack.callback(run, "umount", folder)
    return folder


def _figure(pattern: str, output: str) -> float:
    found = re.search(pattern, output)
    if not found:
        raise BenchError(f"found no result in this output:\n{output[-4000:]}")
    return float(found[1])


def _pgbench(folder: Path, seconds: float) -> float:
    programs = max(Path("/usr/lib/postgresql").iterdir(), key=lambda path: float(path.name)) / "bin"

    def postgres(program: str, *arguments: Word) -> str:
        return run("runuser", "-u", "postgres", "--", programs / program, *arguments, cwd=folder)

    shutil.chown(folder, "postgres")
    control = ("-D", folder / "data", "-l", folder / "log", "-o", f"-h '' -k '{folder}'")
    postgres("initdb", "--no-sync", folder / "data")
    try:
        postgres("pg_ctl", "start", *control)
        postgres("pgbench", "-h", folder, "--initialize", "--scale", PGBENCH_SCALE)
        postgres("psql", "-h", folder, "-c", "checkpoint")
        run("sync", "--file-system", folder)
        load = ("-c", PGBENCH_CLIENTS, "-M", "prepared", "-T", max(round(seconds), 1))
        return _figure(r"tps = ([\d.]+)", postgres("pgbench", "-h", folder, *load))
    finally:
        postgres("pg_ctl", "stop", "-m", "immediate", *control)


def _name_node(folder: Path, _seconds: float) -> float:
    """NNThroughputBenchmark with the paper's 16 threads. It runs for a number of files."""
    java = ("java", "-cp", HDFS_CLASS_PATH)
    package = "org.apache.hadoop.hdfs.server.namenode"
    settings = (
        f"-Dhadoop.tmp.dir={folder}",
        "-Ddfs.namenode.rpc-address=127.0.0.1:0",
        "-Ddfs.namenode.http-address=127.0.0.1:0",
    )
    run(*java, f"{package}.NameNode", *settings, "-format", "-force", cwd=folder)
    load = ("-op", "create", "-threads", 16, "-files", HDFS_FILES, "-keepResults")
    output = run(*java, f"{package}.NNThroughputBenchmark", *settings, *load, cwd=folder)
    return _figure(r"Ops per sec: ([\d.]+)", output)
