"""A scenario's figures as medians and spreads, and its verdicts on the targets."""

import statistics
from collections.abc import Iterable
from typing import Literal, Self

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table


def _number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


class Spread(msgspec.Struct):
    median: float
    low: float
    high: float
    rounds: list[float]

    @classmethod
    def of(cls, values: Iterable[float]) -> Self:
        rounds = list(values)
        return cls(statistics.median(rounds), min(rounds), max(rounds), rounds)

    # Both are taken within each round, so that the machine's drift cancels out.
    def __truediv__(self, other: Self) -> Self:
        return self.of(a / b for a, b in zip(self.rounds, other.rounds, strict=True))

    def __sub__(self, other: Self) -> Self:
        return self.of(a - b for a, b in zip(self.rounds, other.rounds, strict=True))

    def __str__(self) -> str:
        spread = f" ({_number(self.low)} to {_number(self.high)})" if len(self.rounds) > 1 else ""
        return _number(self.median) + spread


class Target(msgspec.Struct):
    claim: str
    verdict: Literal["met", "missed", "inconclusive", "not judged"]
    detail: str


class Report(msgspec.Struct):
    scenario: str
    load: str = ""
    rows: dict[str, dict[str, Spread]] = {}
    notes: list[str] = []
    failures: dict[str, str] = {}
    off_pace: list[str] = []
    targets: list[Target] = []

    def judge(self, claim: str, value: float, limit: float, rows: Iterable[str] = ()) -> None:
        verdict = "met" if value <= limit else "missed"
        if set(rows).intersection(self.off_pace):
            verdict = "inconclusive"
        self.targets.append(Target(claim, verdict, f"{_number(value)} against {_number(limit)}"))

    def has(self, claim: str, column: str, rows: Iterable[str]) -> bool:
        """Whether the figures for a claim are there. If not, it is reported as not judged."""
        if missing := [row for row in rows if column not in self.rows.get(row, {})]:
            self.targets.append(Target(claim, "not judged", f"no figure for {', '.join(missing)}"))
        return not missing

    def show(self) -> None:
        print(f"\n## {self.scenario}: {self.load}")
        columns = list(dict.fromkeys(column for row in self.rows.values() for column in row))
        table = Table("", *columns, box=box.MARKDOWN)
        for name, row in self.rows.items():
            table.add_row(name, *(str(row.get(column, "")) for column in columns))
        if self.rows:
            Console(width=200).print(table)
        for note in self.notes:
            print(note)
        for name in self.off_pace:
            print(f"{name} did not keep the pace: is the machine busy?")
        for name, cause in self.failures.items():
            print(f"FAILED, {name}: {cause}")
        for target in self.targets:
            print(f"{target.verdict.upper()}: {target.claim} ({target.detail})")
