"""Block workloads, run by fio."""

import json
import time
from dataclasses import dataclass

from .rig import GIB, KIB, MIB, busy_seconds, run
from .servers import Export


@dataclass(frozen=True)
class Workload:
    name: str
    pattern: str
    block: int
    depth: int
    extra: tuple[str, ...] = ()


@dataclass(frozen=True)
class Result:
    requests: int
    per_second: float
    # The whole machine's, fio's included.
    cpu_seconds_per_gib: float
    busy_cores: float
    mean_us: float
    median_us: float
    p999_us: float


READ_1 = Workload("4k random read, depth 1", "randread", 4 * KIB, 1)
READ_32 = Workload("4k random read, depth 32", "randread", 4 * KIB, 32)
WRITE_1 = Workload("4k random write, depth 1", "randwrite", 4 * KIB, 1)
WRITE_32 = Workload("4k random write, depth 32", "randwrite", 4 * KIB, 32)
FLUSH = Workload("4k write + flush", "randwrite", 4 * KIB, 1, ("--fsync=1",))
BULK_READ = Workload("1M read, depth 8", "read", MIB, 8)
BULK_WRITE = Workload("1M write, depth 8", "write", MIB, 8)


def fill(export: Export) -> None:
    """Writes every block, so that no later read is of a hole."""
    measure(export, BULK_WRITE, None)


def measure(export: Export, workload: Workload, seconds: float | None) -> Result:
    """Runs for `seconds`, or else once through. A run that writes includes a final flush."""
    if export.is_nbd:
        fio = ["fio", "--name=job", "--ioengine=nbd", f"--uri={export.uri}"]
    else:
        # rbc's buffers are in huge pages, from which a virtual disk can be much faster.
        fio = ["env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1", "fio", "--name=job"]
        fio += ["--ioengine=libaio", "--direct=1", f"--filename={export.path}"]
    busy, began = busy_seconds(), time.monotonic()
    output = run(
        *fio, f"--size={export.size}", f"--rw={workload.pattern}",
        f"--bs={workload.block}", f"--iodepth={workload.depth}", "--randrepeat=0",
        "--end_fsync=1", "--lat_percentiles=1", "--output-format=json",
        *(["--time_based", f"--runtime={round(seconds * 1000)}ms"] if seconds else []),
        *workload.extra,
    )  # fmt: skip
    busy, took = busy_seconds() - busy, time.monotonic() - began
    job = json.loads(output[output.index("{") :])["jobs"][0]
    side = job["write" if "write" in workload.pattern else "read"]
    latency, runtime = side["lat_ns"], max(job["job_runtime"], 1) / 1000
    return Result(
        requests=side["total_ios"],
        per_second=side["total_ios"] / runtime,
        cpu_seconds_per_gib=busy / (side["io_bytes"] / GIB),
        busy_cores=busy / took,
        mean_us=latency["mean"] / 1000,
        median_us=latency["percentile"]["50.000000"] / 1000,
        p999_us=latency["percentile"]["99.900000"] / 1000,
    )
