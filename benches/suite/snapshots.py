"""Snapshots and restores, beside restic."""

import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from signal import SIGTERM

from .report import Table, in_turns, ratios, spread
from .rig import KIB, MIB, TIB, BenchError, Rig, Skipped, Word, process_figure, run
from .servers import Setup, Volume

BLOCK = 4 * KIB
SCATTERED_WRITES = 150_000


@dataclass(frozen=True)
class Round:
    full: float
    later: float
    restore: float
    # The later one's bytes, over those of the change.
    stored: float


def snapshots(rig: Rig) -> str:
    if not shutil.which("restic"):
        raise Skipped("restic is not on the path")
    subjects = {"rbc": _rbc, "restic": _restic}
    rounds = in_turns(rig.options.rounds, subjects, lambda subject: subject(rig))
    table = Table("", "rbc", "restic", "restic ÷ rbc")
    for name, field in (
        ("A full snapshot, s", "full"),
        ("One after the change, s", "later"),
        ("A restore, s", "restore"),
    ):
        ours, theirs = ([getattr(it, field) for it in rounds[who]] for who in subjects)
        ratio = ratios(theirs, ours)
        table.add(name, spread(ours), spread(theirs), spread(ratio))
    ours, theirs = ([it.stored for it in rounds[who]] for who in subjects)
    table.add("Stored ÷ changed", spread(ours), spread(theirs), "")
    memory = _memory(rig)
    table.add("Memory on a sparse 1 TiB, MiB", f"{memory:.0f}", "", "")
    return str(table)


def _image(rig: Rig) -> Path:
    image = rig.folder / "image"
    with image.open("wb") as file:
        file.writelines(os.urandom(MIB) for _ in range(4 * rig.options.size // MIB))
    return image


def _scatter(size: int, blocks: int, *where: Word) -> list[Word]:
    """A command that writes that many different blocks, at the same places each time."""
    return [
        "fio", "--name=job", *where, f"--size={size}", "--rw=randwrite", f"--bs={BLOCK}",
        f"--io_size={blocks * BLOCK}", "--refill_buffers", "--end_fsync=1",
    ]  # fmt: skip


def _nbd(volume: Volume) -> list[Word]:
    return ["--ioengine=nbd", f"--uri=nbd+unix:///?socket={volume.socket}", "--iodepth=16"]


def _snapshot(volume: Volume, repo: Path, *words: Word) -> list[Word]:
    program, verb, *where = volume.command(0, "snapshot")
    return [program, verb, *words, *where, f"--repo=file:{repo}"]


def _timed(*commands: Sequence[Word]) -> float:
    """What an earlier step has left in the page cache does not count."""
    os.sync()
    began = time.monotonic()
    for command in commands:
        run(*command)
    return time.monotonic() - began


def _bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _discard(volume: Volume) -> None:
    volume.check()
    for node in list(volume.processes):
        volume.end(node, SIGTERM)
    for disk in volume.disks:
        disk.unlink()


def _rbc(rig: Rig) -> Round:
    size, repo, image = 4 * rig.options.size, rig.folder / "repo", _image(rig)
    source, changed = Volume(rig, size, None, Setup(sparse=True)), size // BLOCK // 100
    source.open()
    run(*source.command(0, "import"), image)
    image.unlink()
    source.wait_until_protected()
    full, before = _timed(_snapshot(source, repo, "create")), _bytes(repo)
    run(*_scatter(size, changed, *_nbd(source)))
    later = _timed(_snapshot(source, repo, "create"))
    stored = (_bytes(repo) - before) / (changed * BLOCK)
    _discard(source)

    target = Volume(rig, size, None, Setup(sparse=True))
    target.open()
    restore = _timed(_snapshot(target, repo, "restore", "latest", "--source-config", source.config))
    # A restore ends with a ballot.
    target.wait_until_protected()
    _discard(target)
    shutil.rmtree(repo)
    return Round(full, later, restore, stored)


def _restic(rig: Rig) -> Round:
    size, repo, image = 4 * rig.options.size, rig.folder / "repo", _image(rig)
    cache, restored, changed = rig.folder / "cache", rig.folder / "restored", size // BLOCK // 100
    restic: list[Word] = ["env", "RESTIC_PASSWORD=bench", "restic", f"--repo={repo}"]
    restic += [f"--cache-dir={cache}", "--compression=off"]
    run(*restic, "init")
    full, before = _timed([*restic, "backup", image]), _bytes(repo)
    run(*_scatter(size, changed, f"--filename={image}", "--invalidate=0"))
    later = _timed([*restic, "backup", image])
    stored = (_bytes(repo) - before) / (changed * BLOCK)
    image.unlink()
    restore = _timed([*restic, "restore", "latest", f"--target={restored}"], ["sync"])
    for folder in (repo, cache, restored):
        shutil.rmtree(folder)
    return Round(full, later, restore, stored)


def _memory(rig: Rig) -> float:
    """In MiB."""
    # The cache is full before the snapshots, so further writes cannot grow it.
    setup = Setup(settings={"cache": "128M"}, sparse=True)
    volume, repo = Volume(rig, TIB, None, setup), rig.folder / "repo"
    volume.open()
    node = volume.processes[0]
    run(*_scatter(TIB, SCATTERED_WRITES, *_nbd(volume)))
    # This has the node checkpoint and read its tree, as it would by itself.
    run(*volume.command(0, "scrub"))
    own = process_figure(node, "status", "VmHWM")
    writer = rig.spawn(*_scatter(TIB, SCATTERED_WRITES // 4, *_nbd(volume)))
    commands = [_peak(_snapshot(volume, repo, "create"))]
    writer.wait()
    for words in (["create"], ["verify"], ["prune", "--keep=1"]):
        commands.append(_peak(_snapshot(volume, repo, *words)))
    volume.check()
    grown = process_figure(node, "status", "VmHWM") - own
    target = Volume(rig, TIB, None, Setup(sparse=True))
    target.open()
    restore = _snapshot(target, repo, "restore", "latest", "--source-config", volume.config)
    return max(grown + max(commands), _peak(restore)) / KIB


def _peak(command: Sequence[Word]) -> int:
    """Runs it, and returns the most KiB that it has had."""
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise BenchError(f"{command} has failed")
    return usage.ru_maxrss
