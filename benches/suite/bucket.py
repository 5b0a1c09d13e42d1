"""Anchored flushes, with a bucket as the ledger."""

import os
import shutil
import subprocess

from . import fio, link
from .blocks import compete, rates
from .report import Table, whole
from .rig import Rig, Skipped, wait_until
from .servers import Setup, Volume

PORT = 8333
ONE_WAY_DELAY = 0.01
# Only this run's server knows them.
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "bench", "AWS_SECRET_ACCESS_KEY": "bench"}


def bucket(rig: Rig) -> str:
    if not shutil.which("weed"):
        raise Skipped("SeaweedFS is not on the path")
    os.environ.update(CREDENTIALS)
    host = rig.address()
    rig.spawn(
        "weed", "-logtostderr", "server", "-s3", "-master.telemetry=false", f"-ip={host}",
        f"-ip.bind={host}", f"-dir={rig.folder}", "-master.volumeSizeLimitMB=64",
        "-volume.max=16", "-master.raftHashicorp",
    )  # fmt: skip
    wait_until("there is a bucket", lambda: _put(host, "ledgers"))
    wait_until("the server has warmed up", lambda: _put(host, "ledgers/first", "-d", "first"))
    link.relay(rig, (host, PORT + 1), (host, PORT), ONE_WAY_DELAY)
    ledgers = {
        "A folder": None,
        "A bucket": f"s3://ledgers/near?endpoint=http://{host}:{PORT}",
        f"The same, {2 * ONE_WAY_DELAY * 1000:g} ms away": (
            f"s3://ledgers/far?endpoint=http://{host}:{PORT + 1}"
        ),
    }
    exports = {
        name: Volume(rig, rig.options.size, rig.options.via, Setup(f=0, ledger=url)).open()
        for name, url in ledgers.items()
    }
    table = Table("Ledger", f"{fio.FLUSH.name}, a second")
    for name, results in compete(rig, exports, fio.FLUSH).items():
        table.add(name, whole(rates(results)))
    return str(table)


def _put(host: str, path: str, *options: str) -> bool:
    curl = ["curl", "-sf", "--noproxy", "*", "-X", "PUT", "--aws-sigv4", "aws:amz:us-east-1:s3"]
    curl += [
        "--user",
        ":".join(CREDENTIALS.values()),
        "-H",
        "x-amz-content-sha256: UNSIGNED-PAYLOAD",
    ]
    curl += [*options, f"http://{host}:{PORT}/{path}"]
    return subprocess.run(curl, check=False).returncode == 0
