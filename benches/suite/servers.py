"""rbc and its peers, each serving a disk of its own."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from signal import Signals

from .rig import MIB, ROOT, BenchError, Process, Rig, Word, run, wait_until

RBC = ROOT / "target/release/rbc"
PORT = 7400


@dataclass(frozen=True)
class Export:
    """Where a client finds a disk: an NBD socket, a device or a file."""

    path: Path
    size: int
    is_nbd: bool = True

    @property
    def uri(self) -> str:
        return f"nbd+unix:///?socket={self.path}"


@dataclass(frozen=True)
class Setup:
    """How a volume differs from the default."""

    f: int = 1
    commit: str = "disk"
    settings: Mapping[str, str] = field(default_factory=dict)
    # Sparse files, even where real disks were given.
    sparse: bool = False
    program: Path = RBC
    # The default is a folder.
    ledger: str | None = None


DEFAULT = Setup()


class Volume:
    """An rbc volume. Node 0 is its primary."""

    def __init__(self, rig: Rig, size: int, via: str | None, setup: Setup = DEFAULT) -> None:
        self.rig, self.size, self.name = rig, size, rig.name("bench")
        self.program = setup.program
        self.socket = rig.folder / f"{self.name}.sock"
        self.via = via or f"nbd:{self.socket}"
        self.hosts = [rig.address() for _ in range(setup.f + 1)]
        self.disk_size = (size * 103 // 100 // MIB + 65) * MIB
        if setup.sparse:
            folders = [rig.folder] + [rig.backups] * setup.f
            self.disks = [rig.file(folder, self.disk_size) for folder in folders]
        else:
            self.disks = [rig.disk(self.disk_size)]
            self.disks += [rig.backup_disk(self.disk_size) for _ in range(setup.f)]
        run(
            self.program, "init", self.name, "--dir", rig.folder, "--size", size,
            "--commit", setup.commit, "--ledger", setup.ledger or f"file:{rig.folder}/ledger",
            *(f"--node=n{node}={host}:{PORT}" for node, host in enumerate(self.hosts)),
        )  # fmt: skip
        self.config = rig.folder / f"{self.name}.toml"
        with self.config.open("a") as file:
            file.writelines(f"{key} = {json.dumps(text)}\n" for key, text in setup.settings.items())
        self.processes: dict[int, Process] = {}
        self.ballot: object = None

    def open(self) -> Export:
        """Starts the nodes that have not been started."""
        for node in reversed(range(len(self.disks))):
            if node not in self.processes:
                self.start(node)
        self.wait_until_protected()
        return Export(Path(str(self.status()["device"])), self.size, self.via.startswith("nbd:"))

    def start(self, node: int, config: Path | None = None) -> None:
        serve = [*self.command(node, "serve", config), self.disks[node], "--overwrite"]
        self.processes[node] = self.rig.spawn(*serve, "--via", "auto" if node else self.via)

    def end(self, node: int, how: Signals) -> None:
        process = self.processes.pop(node)
        process.send_signal(how)
        process.wait()

    def command(self, node: int, verb: str, config: Path | None = None) -> list[Word]:
        where: list[Word] = ["--config", config or self.config, "--run-dir", self.rig.run_folder]
        return [self.program, verb, *where, f"--node=n{node}"]

    def status(self, node: int = 0) -> dict[str, object]:
        """Empty while the node is starting."""
        if any(process.poll() is not None for process in self.processes.values()):
            raise BenchError(f"a node has ended:\n{(self.rig.folder / 'log').read_text()}")
        try:
            return dict(json.loads(run(*self.command(node, "status"), "--json")))
        except BenchError:
            return {}

    def wait_until_protected(self) -> None:
        wait_until("the volume is protected", lambda: self.status().get("state") == "protected")
        self.ballot = self.status()["ballot"]

    def check(self) -> None:
        """A run in which a backup dropped out was not a run of this setup."""
        status = self.status()
        if (status.get("state"), status.get("ballot")) != ("protected", self.ballot):
            raise BenchError(f"the volume did not stay protected: {status}")


def bare(rig: Rig, size: int) -> Export:
    return Export(rig.disk(size), size, is_nbd=False)


def nbdkit(rig: Rig, size: int) -> Export:
    socket = rig.folder / rig.name("socket")
    rig.spawn("nbdkit", "--foreground", "--unix", socket, "file", rig.disk(size))
    return _listening(socket, size)


def qemu_nbd(rig: Rig, size: int) -> Export:
    return _qemu_nbd(rig, size, "--format=raw", rig.disk(size))


def luks(rig: Rig, size: int) -> Export:
    disk, secret = rig.disk(size + 16 * MIB), "--object=secret,id=key,data=bench"
    # qemu-img fails if its trial of the hash ends within one clock tick, as SHA-256 can.
    options = "key-secret=key,iter-time=50,hash-alg=sha512"
    run("qemu-img", "create", secret, "-f", "luks", "-o", options, disk, size)
    driver = "host_device" if disk.is_block_device() else "file"
    image = f"driver=luks,key-secret=key,file.driver={driver},file.filename={disk}"
    return _qemu_nbd(rig, size, secret, "--image-opts", image)


def _qemu_nbd(rig: Rig, size: int, *image: Word) -> Export:
    socket = rig.folder / rig.name("socket")
    rig.spawn("qemu-nbd", "--cache=none", "--persistent", "--socket", socket, *image)
    return _listening(socket, size)


def _listening(socket: Path, size: int) -> Export:
    wait_until(f"{socket} exists", socket.exists)
    return Export(socket, size)
