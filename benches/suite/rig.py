"""Folders, disks and processes that last for one section of the benchmark."""

import itertools
import json
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/performance.md"
KIB, MIB, GIB, TIB = (1 << shift for shift in (10, 20, 30, 40))
SECTOR = 512
PATIENCE_SECONDS = 300

Process = subprocess.Popen[bytes]
Word = str | int | float | Path


class BenchError(Exception):
    """Something went wrong, so no figure may be reported."""


class Skipped(Exception):
    """This machine cannot run the section."""


@dataclass(frozen=True)
class Options:
    rounds: int
    seconds: float
    size: int
    via: str | None
    folder: Path
    backup_folder: Path
    disk: Path | None
    backup_disk: Path | None
    output: Path
    baseline: Path | None


def run(*command: Word, cwd: Path | None = None) -> str:
    """Returns all that the command printed."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, cwd=cwd, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT, text=True, check=False,
    )  # fmt: skip
    if done.returncode != 0:
        raise BenchError(f"`{shlex.join(words)}` failed:\n{done.stdout[-4000:]}")
    return done.stdout


def bench_program(package: str, target: str) -> Path:
    """Builds a benchmark target. Only cargo knows the name of its file."""
    build = "cargo", "bench", "--locked", "--no-run", "--message-format=json"
    lines = run(*build, "-p", package, "--bench", target, cwd=ROOT).splitlines()
    built = (json.loads(line) for line in lines if line.startswith("{"))
    return next(Path(it["executable"]) for it in built if it.get("executable"))


def wait_until(what: str, is_ready: Callable[[], bool], pause: float = 0.05) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not is_ready():
        if time.monotonic() > deadline:
            raise BenchError(f"gave up waiting until {what}")
        time.sleep(pause)


def need_root(why: str) -> None:
    if os.geteuid() != 0:
        raise Skipped(f"{why}, which needs root")


def busy_seconds() -> float:
    """The time that all cores have spent on anything but idling."""
    ticks = [int(field) for field in Path("/proc/stat").read_text().split()[1:8]]
    return (sum(ticks) - ticks[3] - ticks[4]) / os.sysconf("SC_CLK_TCK")


def process_figure(process: Process, file: str, key: str) -> int:
    """One number from a file of `key: value` lines in /proc."""
    lines = Path(f"/proc/{process.pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


class Rig(ExitStack):
    """Undoes, in reverse order, all that was set up through it."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        self.folder = self._temporary_folder(options.folder)
        self.backups = self._temporary_folder(options.backup_folder)
        # In memory, as /run is.
        self.run_folder = self._temporary_folder(Path("/dev/shm"))
        self._numbers = itertools.count(1)
        self._used_sectors: dict[Path, int] = {}

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def address(self) -> str:
        """A loopback address that nothing else in this section has."""
        return f"127.74.0.{next(self._numbers)}"

    def spawn(self, *command: Word) -> Process:
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(
                [str(word) for word in command], stdin=subprocess.DEVNULL, stdout=log,
                stderr=log, start_new_session=True,
            )  # fmt: skip
        self.callback(process.wait)
        self.callback(process.terminate)
        return process

    def disk(self, size: int) -> Path:
        device = self.options.disk
        return self._partition(device, size) if device else self.file(self.folder, size)

    def backup_disk(self, size: int) -> Path:
        device = self.options.backup_disk
        return self._partition(device, size) if device else self.file(self.backups, size)

    def file(self, folder: Path, size: int) -> Path:
        path = folder / self.name("disk")
        with path.open("wb") as file:
            file.truncate(size)
        return path

    def _temporary_folder(self, parent: Path) -> Path:
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rbc-", dir=parent)))
        # PostgreSQL runs as another user.
        folder.chmod(0o755)
        return folder

    def _partition(self, device: Path, size: int) -> Path:
        """The next part of a real disk. Only the kernel knows of it: no table is written."""
        number, sectors = next(self._numbers), -(-size // MIB) * MIB // SECTOR
        start = self._used_sectors.get(device, MIB // SECTOR)
        self._used_sectors[device] = start + sectors
        if (start + sectors) * SECTOR + MIB > int(run("blockdev", "--getsize64", device)):
            raise BenchError(f"{device} is too small; use a larger disk, or a lower --mib")
        run("addpart", device, number, start, sectors)
        self.callback(run, "delpart", device, number)
        path = Path(f"{device}p{number}" if device.name[-1].isdigit() else f"{device}{number}")
        wait_until(f"{path} exists", path.exists)
        return path
