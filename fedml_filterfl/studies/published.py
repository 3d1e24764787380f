"""A paper's figures, from the CSV file beside a study."""

import csv
from collections.abc import Mapping
from pathlib import Path

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.settings.keys import known_keys

FIGURES = ("ma", "asr", "auc", "tpr_at_1", "far", "frr", "defense_seconds")


def read_published(path: Path) -> list[tuple[dict[str, str], dict[str, float]]]:
    """Read the table beside a study: columns of settings, then of figures."""
    if not path.is_file():
        return []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [{k.strip().lower(): v for k, v in r.items() if v} for r in csv.DictReader(file)]
        if unknown := {key for row in rows for key in row} - {*FIGURES, *known_keys()}:
            raise ValueError(f"its column '{min(unknown)}' is neither a setting nor a figure")
        return [
            (
                {key: value for key, value in row.items() if key not in FIGURES},
                {key: float(value) for key, value in row.items() if key in FIGURES},
            )
            for row in rows
        ]
    except (OSError, ValueError, AttributeError, csv.Error) as error:
        raise InputError(f"cannot read the published figures in {path}: {error}") from error


def matches(where: Mapping[str, str], shown: Mapping[str, str]) -> bool:
    """Tell whether a run has all the settings that a row has filled in."""
    return all(shown.get(key, "none") == value.strip().lower() for key, value in where.items())
