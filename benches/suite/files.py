"""Two workloads on many small files, after Filebench's Varmail and Webserver profiles."""

import multiprocessing
import os
import random
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from .rig import KIB

CLIENTS = 16
FILES_PER_CLIENT = 64
MEAN_BYTES = 16 * KIB
DATA = os.urandom(2 * MEAN_BYTES)

# Does some operations on one client's files, and returns how many.
Step = Callable[[list[str]], int]


def varmail(folder: Path, seconds: float) -> float:
    """Deletes, delivers, answers and reads mail, with an fsync for each write."""
    return _operations_per_second(folder, seconds, _mail_step)


def webserver(folder: Path, seconds: float) -> float:
    """Reads ten whole files and appends to a log. Each read misses the page cache."""
    return _operations_per_second(folder, seconds, _web_step)


def _mail_step(files: list[str]) -> int:
    replaced, answered, read = random.sample(files, 3)
    os.unlink(replaced)
    _append(replaced, sync=True)
    _read(answered)
    _append(answered, sync=True)
    _read(read)
    return 5


def _web_step(files: list[str]) -> int:
    log, *pages = files
    for page in random.sample(pages, 10):
        _read(page, forget=True)
    _append(log, sync=False)
    return 11


def _append(path: str, *, sync: bool) -> None:
    with open(path, "ab", buffering=0) as file:
        file.write(DATA[: random.randrange(1, len(DATA))])
        if sync:
            os.fsync(file.fileno())


def _read(path: str, *, forget: bool = False) -> None:
    with open(path, "rb", buffering=0) as file:
        file.read()
        if forget:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _client(files: list[str], until: float, step: Step) -> int:
    random.seed()
    operations = 0
    while time.monotonic() < until:
        operations += step(files)
    return operations


def _operations_per_second(folder: Path, seconds: float, step: Step) -> float:
    """The time includes a final sync."""
    owned = [[f"{folder}/{who}-{n}" for n in range(FILES_PER_CLIENT)] for who in range(CLIENTS)]
    for files in owned:
        for path in files:
            _append(path, sync=False)
    os.sync()
    with ProcessPoolExecutor(CLIENTS, multiprocessing.get_context("fork")) as pool:
        began = time.monotonic()
        operations = sum(pool.map(partial(_client, until=began + seconds, step=step), owned))
        os.sync()
        return operations / (time.monotonic() - began)
