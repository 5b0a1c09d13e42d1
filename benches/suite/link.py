"""The link between nodes: how fast loopback is, and a slower one."""

import multiprocessing
import queue
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from .rig import MIB, Rig, run

Address = tuple[str, int]
# The most reads that a relay holds for one direction.
MAX_HELD = 64


def _in_background(rig: Rig, work: Callable[[], None]) -> None:
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    rig.callback(process.join)
    rig.callback(process.kill)


def tls_bytes_per_second(rig: Rig, seconds: float) -> float:
    """One TLS 1.3 stream between two processes that do nothing else."""
    host, pem = rig.address(), rig.folder / rig.name("pem")
    run(
        "openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=bench",
        "-keyout", f"{pem}.key", "-out", pem,
    )  # fmt: skip
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(pem, f"{pem}.key")
    with socket.create_server((host, 0)) as listener:

        def send() -> None:
            data = bytes(MIB)
            with suppress(OSError), server.wrap_socket(listener.accept()[0], True) as stream:
                while True:
                    stream.sendall(data)

        _in_background(rig, send)
        connection = socket.create_connection(listener.getsockname())
    client = ssl.create_default_context(cafile=pem)
    with client.wrap_socket(connection, server_hostname="bench") as stream:
        buffer, received, began = bytearray(MIB), 0, time.monotonic()
        while (took := time.monotonic() - began) < seconds:
            received += stream.recv_into(buffer)
    return received / took


def relay(rig: Rig, front: Address, back: Address, delay: float) -> None:
    """Forwards connections to `front`, and holds each byte for at least `delay` each way.

    Not every kernel has netem, so this is a process, and takes its share of the cores.
    """
    with socket.create_server(front) as listener:

        def accept() -> None:
            while True:
                near = listener.accept()[0]
                with suppress(OSError):
                    far = socket.create_connection(back)
                    _forward(near, far, delay)
                    _forward(far, near, delay)

        _in_background(rig, accept)


def _forward(source: socket.socket, sink: socket.socket, delay: float) -> None:
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    held: queue.Queue[tuple[float, bytes]] = queue.Queue(MAX_HELD)

    def receive() -> None:
        with suppress(OSError):
            while data := source.recv(MIB):
                held.put((time.monotonic() + delay, data))
        held.put((0, b""))

    def send() -> None:
        with suppress(OSError):
            for due, data in iter(held.get, (0, b"")):
                if (early := due - time.monotonic()) > 0:
                    time.sleep(early)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    for work in (receive, send):
        threading.Thread(target=work, daemon=True).start()
