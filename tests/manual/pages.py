"""Reads the manual: the steps of a page, and its links. Run it to check every link."""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROMPT = re.compile(r"(a|b|both|monitor)# (.*)")
PARTS = re.compile(r"<!-- scene: (.*?) -->|^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


@dataclass
class Command:
    machine: str
    text: str
    output: list[str] = field(default_factory=list)

    def is_unfinished(self):
        has_document = "<<END" in self.text and not self.text.endswith("\nEND")
        return has_document or self.text.endswith("\\")

    def explains(self, printed):
        """Whether it has printed the page's lines in order. Ballots and writes may differ."""
        lines = iter(printed.splitlines())
        return all(any(map(_pattern(line).fullmatch, lines)) for line in self.output if line != "…")


def _pattern(line):
    text = re.escape(" ".join(line.split())).replace(r"\ ", r"\s+")
    text = re.sub(r"(ballot|write)\\s\+\d+", r"\1 \\d+", text).replace("ublkb0", r"ublkb\d+")
    return re.compile(r"\s*" + text.replace("…", ".*").replace("TOKEN", r"\S+") + r"\s*")


def steps(page):
    """Each is a Command, or the words of a scene: something that happens to the reader."""
    for scene, kind, block in PARTS.findall(page.read_text()):
        if scene:
            yield scene.split()
        elif kind == "console":
            yield from _commands(block)
        elif kind != "yaml":
            sys.exit(f"{page}: no test runs a block of the kind {kind!r}; use `console`")


def _commands(block):
    commands = []
    for line in block.splitlines():
        if commands and commands[-1].is_unfinished():
            commands[-1].text += "\n" + line
        elif prompted := PROMPT.fullmatch(line):
            commands.append(Command(*prompted.groups()))
        elif line.strip():
            commands[-1].output.append(line)
    return commands


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", PARTS.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for link in re.findall(r"\]\(([^)\s:]+)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in _anchors(target)):
                yield f"{page.relative_to(ROOT)}: {link} leads nowhere"


if __name__ == "__main__":
    sys.exit("\n".join(broken_links()) or None)
