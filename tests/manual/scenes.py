"""The tutorial's two VMs, its bucket and its Prometheus. This process has namespaces of its own."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

from pages import ROOT

ADDRESSES = {"a": "10.0.0.1", "b": "10.0.0.2"}
PATIENCE = 240
SIGNED = "curl -fsS --aws-sigv4 aws:amz:us-east-1:s3 --user name:secret"
BUCKET = "https://s3.example.com/acme"


def sh(script):
    return subprocess.check_output(["bash", "-ec", script], text=True, stderr=subprocess.STDOUT)


def wait_until(what, holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting until {what}")
        time.sleep(2)


def launch(name, *command):
    with open(f"{name}.log", "a") as log:
        options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        variables = os.environ | {"TMPDIR": os.getcwd()}
        return subprocess.Popen(command, env=variables, start_new_session=True, **options)


def run(machine, command):
    """Returns the status and the output. On a VM, variables and the folder last as in one shell."""
    if machine == "monitor":
        ran = subprocess.run(["bash", "-c", command], capture_output=True, text=True, check=False)
        return ran.returncode, ran.stdout + ran.stderr
    script = f"""exec </dev/null 2>&1; cd /root; [ ! -e /run/shell ] || . /run/shell
        eval {shlex.quote(command)}; status=$?
        {{ export -p; echo "cd $PWD"; }} >/run/shell; echo "exit-status $status\""""
    with socket.create_connection((ADDRESSES[machine], 2222), PATIENCE) as shell:
        # The server ignores SIGCHLD, and so would each command.
        shell.sendall(f"exec env --default-signal bash -c {shlex.quote(script)}\n".encode())
        output = ""
        # A daemon that the command has started may keep the connection open.
        for line in shell.makefile(errors="replace"):
            if status := re.fullmatch(r"(.*)exit-status (\d+)\n", line):
                return int(status[2]), output + status[1]
            output += line
    # Only a shutdown ends the shell.
    return int(command != "systemctl reboot"), output


def must(machine, command):
    status, output = run(machine, command)
    assert status == 0, f"{machine}# {command}\n{output}"
    return output


def answers(machine, command="true"):
    try:
        return run(machine, command)[0] == 0
    except OSError:
        return False


class Site:
    """Its public methods are the scenes that a page can name."""

    def __init__(self, binary):
        self.vms, self.disk_size = {}, "330M"
        sh(f"{ROOT}/scripts/package {shlex.quote(binary)} .")
        subprocess.run(ROOT / "tests/manual/outside", check=True)
        for machine in ADDRESSES:
            self._blank(machine)
        self.power_on(*ADDRESSES)
        wait_until("there is a bucket", lambda: answers("monitor", f"{SIGNED} -X PUT {BUCKET}"))

    def _blank(self, machine):
        sh(f"rm -f {machine}.tar {machine}-[12]; truncate -s {self.disk_size} {machine}-{{1,2}}")

    def power_on(self, *machines):
        for name in machines:
            self.vms[name] = launch(
                name, ROOT / "tests/vm/run-in-vm", "--tap", f"to-{name}", "--disk", f"{name}-1",
                "--disk", f"{name}-2", "--", ROOT / "tests/manual/machine", name, ADDRESSES[name],
            )  # fmt: skip
        for name in machines:
            wait_until(
                f"{name} is up", lambda name=name: answers(name, "systemctl start basic.target")
            )

    def cut_power(self, *machines):
        for name in machines:
            must(name, "keep")
        for name in machines:
            os.killpg(self.vms[name].pid, signal.SIGKILL)
        for name in machines:
            self.await_shutdown(name)

    def shut_down(self, machine):
        must(machine, "systemctl reboot")
        self.await_shutdown(machine)

    def await_shutdown(self, machine):
        self.vms.pop(machine).wait(PATIENCE)

    def replace_machine(self, machine):
        self._blank(machine)
        self.power_on(machine)

    def replace_disk(self, machine):
        must(machine, "blkdiscard --force /dev/nvme1n1")

    def enlarge_disks(self):
        """QEMU shows a new size only at a boot."""
        self.disk_size = "360M"
        for machine in ADDRESSES:
            self.shut_down(machine)
        sh(f"truncate -s {self.disk_size} [ab]-[12]")
        self.power_on(*ADDRESSES)

    def allow_for_emulation(self):
        for machine in ADDRESSES:
            must(machine, "sed -i '1i timeout = 10' /etc/rbc/pg.toml")

    def write_prometheus_settings(self):
        page = (ROOT / "docs/tutorial.md").read_text()
        Path("/etc/prometheus/prometheus.yml").write_text(page.split("```yaml")[1].split("```")[0])

    def check_prometheus(self):
        def has(path, text):
            return answers("monitor", f"curl -fsS 127.0.0.1:9090/api/v1/{path} | grep -F '{text}'")

        wait_until("it has the rules", lambda: has("rules", "RbcDamagedBlocks"))
        snapshots = "query --data query=count\\(rbc_snapshot_age_seconds\\)"
        wait_until("both nodes report the snapshot", lambda: has(snapshots, '"2"]'))

    def empty_ledger(self):
        for key in re.findall("<Key>(.*?)</Key>", sh(f"{SIGNED} '{BUCKET}?prefix=ledger'")):
            sh(f"{SIGNED} -X DELETE '{BUCKET}/{key.replace('!', '%21')}'")

    def make_old_disk(self):
        must(
            "a",
            "mkdir old && echo Dear reader >old/letter && mkfs.ext4 -q -b 4096 -d old old.img 32M",
        )

    def remove_volume(self, name):
        must("a", f"umount /dev/rbc/{name}")
        for machine in ADDRESSES:
            must(machine, f"systemctl disable --now rbc@{name}")
        for machine in ADDRESSES:
            must(machine, f"rbc destroy {name} --yes && blkdiscard -f /dev/nvme2n1")

    def begin_page(self):
        """Each how-to page starts with new shells, and with the protected volume's primary on a."""
        for machine in ADDRESSES:
            must(machine, "unset ${!AWS_*} ${!RBC_*}; cd /root")
        healthy = "rbc status | grep ' is protected' && rbc switchover --to a && pg_isready"
        wait_until("a is the primary", lambda: answers("a", healthy))

    def save_logs(self):
        for name in self.vms:
            if answers(name):
                Path(f"{name}.journal").write_text(run(name, "journalctl --no-pager")[1])
        shutil.rmtree("store")
