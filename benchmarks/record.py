"""Prints and writes each result as it comes, so that a run that is cut short leaves them all."""

from collections.abc import Iterable
from pathlib import Path

from benchmarks import report, summary
from benchmarks.floors import Ceilings
from benchmarks.measure import Measurement
from benchmarks.settings import RowKey, Settings


class Record:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self.settings, self.folder = settings, folder
        self.ceilings: Ceilings | None = None
        self.by_key: dict[RowKey, Measurement] = {}
        self._printed_case: tuple[str, str] | None = None
        # Ratios come from this many rows: a sum over half of a section's cases would mislead.
        self._settled = 0

    @property
    def rows(self) -> list[Measurement]:
        return list(self.by_key.values())

    def settle(self, rows: Iterable[Measurement] = ()) -> None:
        """Says that every section so far has all its rows. `rows` stand until results come."""
        self.by_key |= {row.key: row for row in rows}
        self._settled = len(self.by_key)
        self._write()

    def add(self, row: Measurement) -> None:
        self.by_key[row.key] = row
        self._write()
        case = row.key[:2]
        if case != self._printed_case:
            print(f"\n{row.table}: {row.case}")
        self._printed_case = case
        first = next(each for key, each in self.by_key.items() if key[:2] == case)
        print(report.line(row, first), flush=True)

    def print_conclusions(self) -> None:
        print("", *self._conclusions(), sep="\n\n", flush=True)

    def _conclusions(self) -> list[str]:
        rows, preamble = self.rows[: self._settled], report.preamble(self.settings, self.ceilings)
        return [*preamble, *report.conclusions(rows, self.settings), *summary.ratio_table(rows)]

    def _write(self) -> None:
        rows = self.rows
        texts = {
            "results.md": "\n\n".join([*self._conclusions(), *report.measurement_tables(rows)]),
            "results.json": report.as_json(
                rows, rows[: self._settled], self.settings, self.ceilings
            ),
        }
        draft = self.folder / "results.tmp"  # A kill never leaves half a file.
        for name, text in texts.items():
            draft.write_text(text + "\n", encoding="utf-8")
            draft.replace(self.folder / name)
