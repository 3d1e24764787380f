"""Writes the detection tables of docs/ from a finished ``detection`` study.

Usage: python benchmarks/detection.py runs/detection
"""

import csv
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from fedml_filterfl.studies.results import Result, find_results

DOCS = Path(__file__).parents[1] / "docs"
DATA = {"mnist": "MNIST", "cifar10": "CIFAR-10"}
ATTACKERS = {"6": "paper's", "2": "quiet"}
CONTROLS = ("placebo", "feature_skew", "epochs", "client_dropout")
FIGURES = ("auc", "tpr_at_1", "far", "frr")


class Row(NamedTuple):
    """One replay. A control without attackers has no ``attacker``."""

    dataset: str
    attacker: str
    case: str
    defense: str
    auc: float | None
    tpr_at_1: float | None
    far: float | None
    frr: float


def row(result: Result) -> Row:
    """Name a replay's case, and take its figures."""
    settings, summary = result.folder.settings(), result.summary
    case = settings["attack_type"]
    if not settings["enable_attack"]:
        differing = (key for key in ("feature_skew", "client_dropout") if settings.get(key))
        case, attacker = next(differing, "epochs"), ""
    else:
        attacker = ATTACKERS[str(settings["attack_epochs"])]
        case = case if settings["attack_poison_rate"] else "placebo"
    figures = (summary[name] for name in FIGURES)
    return Row(settings["dataset"], attacker, case, settings["defense_type"], *figures)


def cell(rows: Sequence[Row], names: Sequence[str], **wanted: str) -> str:
    """Return the mean of each named figure over the rows that are ``wanted``."""
    chosen = [r for r in rows if all(getattr(r, key) == value for key, value in wanted.items())]
    columns = ([getattr(r, name) for r in chosen] for name in names)
    return " / ".join(f"{fmean(c):.0f}" if c and None not in c else "–" for c in columns)


def write(name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file under docs/."""
    with (DOCS / name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])


def main(folder: str) -> None:
    """Write every replay, and three views of them."""
    results = find_results([Path(folder)])
    if unfinished := [r.folder.path.name for r in results if not r.summary]:
        sys.exit(f"{len(unfinished)} runs have not finished, such as {unfinished[0]}")
    rows = sorted(row(r) for r in results if "replay_of" in r.settings)
    write("detection.csv", Row._fields, rows)
    attacked = [r for r in rows if r.case not in CONTROLS]
    defenses = sorted({r.defense for r in rows}, key=lambda name: (name != "filterfl", name))
    columns = {
        f"{title}, {attacker}": {"dataset": dataset, "attacker": attacker}
        for dataset, title in DATA.items()
        for attacker in ATTACKERS.values()
    }

    def line(label: str, **wanted: str) -> list[str]:
        return [f"`{label}`", *(cell(attacked, FIGURES, **wanted, **c) for c in columns.values())]

    by_defense = [line(name, defense=name) for name in defenses]
    write("results/detection_defenses.csv", ["Defense", *columns], by_defense)
    cases = sorted({r.case for r in attacked})
    by_case = [line(case, case=case, defense="filterfl") for case in cases]
    write("results/detection_filterfl.csv", ["Attack", *columns], by_case)

    def false_alarms(defense: str, case: str) -> str:
        return ", ".join(cell(rows, ["frr"], defense=defense, case=case, dataset=d) for d in DATA)

    write(
        "results/detection_controls.csv",
        ["Defense", "placebo", "`feature_skew: 0.3`", "`epochs: [1, 5]`", "`client_dropout: 0.3`"],
        ([f"`{name}`", *(false_alarms(name, case) for case in CONTROLS)] for name in defenses),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
