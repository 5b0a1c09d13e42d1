"""Taking turns, and turning the rounds into tables in the performance page."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import TypeVar

Subject = TypeVar("Subject")
Outcome = TypeVar("Outcome")


def in_turns(
    rounds: int, subjects: Mapping[str, Subject], measure: Callable[[Subject], Outcome]
) -> dict[str, list[Outcome]]:
    """Measures each subject once a round. Each round begins with another."""
    outcomes: dict[str, list[Outcome]] = {name: [] for name in subjects}
    names = list(subjects)
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            outcomes[name].append(measure(subjects[name]))
    return outcomes


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Round by round, so that a slow minute of the machine's affects both sides."""
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, with the lowest and the highest."""
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f}–{max(values):,.{digits}f})"


def whole(values: Iterable[float]) -> str:
    return f"{median(values):,.0f}"


class Table:
    def __init__(self, *columns: str) -> None:
        self.lines = [_line(columns), "|---" * len(columns) + "|"]
        print(self.lines[0], file=sys.stderr)

    def add(self, *cells: str) -> None:
        self.lines.append(_line(cells))
        print(self.lines[-1], file=sys.stderr)

    def __str__(self) -> str:
        return "\n".join(self.lines)


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def published(page: Path, section: str) -> str:
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    return text.partition(f"<!-- {section} -->")[2].partition(f"<!-- /{section} -->")[0].strip()


def publish(page: Path, section: str, text: str) -> None:
    """Replaces what stands between the section's markers, or else appends it."""
    begin, end = f"<!-- {section} -->", f"<!-- /{section} -->"
    block = f"{begin}\n{text}\n{end}"
    old = page.read_text(encoding="utf-8") if page.exists() else ""
    new, found = re.subn(f"{begin}.*?{end}", lambda _: block, old, flags=re.DOTALL)
    page.write_text(new if found else f"{old}\n{block}\n", encoding="utf-8")
