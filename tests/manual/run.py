"""Types the commands of the tutorial and the how-to pages on two VMs, and checks what they print.

run.py BINARY FOLDER [PAGE]...: as root, and as the first process of new namespaces.
FOLDER is emptied, and keeps the logs. The pages always begin with the tutorial.
"""

import os
import re
import shutil
import sys
import time

from pages import ROOT, Command, steps
from scenes import PATIENCE, Site, run

# The last two change the volume for good.
LAST = ["leaked-key", "retire"]
# These only look, so they are repeated until they show what the page says to wait for.
LOOKS = re.compile(r"rbc (status|history|recover$)|runuser .*'(table|create table) ")


class Reader:
    def __init__(self, site):
        self.site, self.token, self.began = site, "TOKEN", time.monotonic()

    def say(self, text):
        print(f"[{time.monotonic() - self.began:.0f} s] {text}", flush=True)

    def follow(self, page):
        self.say(f"== {page.name}")
        for step in steps(page):
            if not isinstance(step, Command):
                self.say(" ".join(step))
                getattr(self.site, step[0])(*step[1:])
                continue
            for machine in ("a", "b") if step.machine == "both" else (step.machine,):
                self.type(machine, step)

    def type(self, machine, command):
        deadline = time.monotonic() + (PATIENCE if LOOKS.match(command.text) else 0)
        should_fail = any(line.startswith("rbc: ") for line in command.output)
        while True:
            status, printed = run(machine, command.text.replace("TOKEN", self.token))
            is_right = (status != 0) == should_fail and command.explains(printed)
            if is_right or time.monotonic() > deadline:
                break
            time.sleep(3)
        self.say(f"{machine}# {command.text}\n{printed}")
        assert is_right, f"it has exited with {status}, and the page says {command.output}"
        self.token = [self.token, *re.findall(r"--accept-rollback (\S+)", printed)][-1]


def main(binary, folder, *names):
    assert os.getpid() == 1, "run this with `make test-manual`"
    binary = os.path.abspath(binary)
    shutil.rmtree(folder, ignore_errors=True)
    os.makedirs(folder)
    os.chdir(folder)
    pages = {page.stem: page for page in sorted(ROOT.glob("docs/how-to/*.md"))}
    names = names or [*(name for name in pages if name not in LAST), *LAST]
    reader = Reader(Site(binary))
    try:
        reader.follow(ROOT / "docs/tutorial.md")
        for name in names:
            reader.site.begin_page()
            reader.follow(pages[name])
    finally:
        reader.site.save_logs()
    reader.say(f"passed: the tutorial, {', '.join(names)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
