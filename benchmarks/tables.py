"""Writes the tables of docs/results.md from the CSV files in docs/results/.

Usage: python benchmarks/tables.py

The page marks a table's place with ``<!-- NAME.csv -->`` and ``<!-- end -->``. In a file with an
``Aim`` column, a figure beyond that row of aims.csv is set in bold.
"""

import csv
import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "results.md"
PLACE = re.compile(r"^<!-- (\w+\.csv) -->\n.*?^<!-- end -->$", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"-?\d+(\.\d+)?")
FIGURES = re.compile(r"([-–\d.,/()% ]|of|to|under|not run)*")


def read(name: str) -> list[list[str]]:
    """Return a file's header and rows."""
    with (PAGE.with_suffix("") / name).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def bold_above(limit: float, cell: str) -> str:
    """Mark each figure of a cell that is over ``limit``."""
    return NUMBER.sub(
        lambda found: f"**{found[0]}**" if float(found[0]) > limit else found[0], cell
    )


def marked(header: list[str], row: list[str]) -> list[str]:
    """Return a row without its aim, and with its misses in bold."""
    names, *aims = read("aims.csv")
    aim = {aim[0]: aim for aim in aims}[row[-1]]
    limits = {name: float(s) for name, s in zip(names, aim, strict=True) if NUMBER.fullmatch(s)}
    return [
        bold_above(limits[name], cell) if name in limits else cell
        for name, cell in zip(header[:-1], row[:-1], strict=True)
    ]


def table(name: str) -> str:
    """Return a file as Markdown, with its columns of figures set to the right."""
    header, *rows = read(name)
    columns = zip(*rows, strict=True)
    rule = ["--:" if all(map(FIGURES.fullmatch, cells)) else "---" for cells in columns]
    if header[-1] == "Aim":
        header, rule, rows = header[:-1], rule[:-1], [marked(header, row) for row in rows]
    rows = [[re.sub(r"(?<!\w)-(?=\d)", "−", cell) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def filled(page: str) -> str:
    """Return the page with every table made anew."""
    return PLACE.sub(
        lambda found: f"<!-- {found[1]} -->\n\n{table(found[1])}\n\n<!-- end -->", page
    )


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
