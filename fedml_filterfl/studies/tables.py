"""One table of mean ± standard deviation over seeds, in each format."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pylatexenc.latexencode import unicode_to_latex

from fedml_filterfl.runs.cells import as_text
from fedml_filterfl.runs.summary import still_moving
from fedml_filterfl.studies.results import Group, differing_keys

TITLES = {
    "ma": "MA",
    "asr": "ASR",
    "final_ma": "final MA",
    "final_asr": "final ASR",
    "auc": "AUC",
    "tpr_at_1": "TPR at 1 %",
    "far": "FAR",
    "frr": "FRR",
    "defense_seconds": "defense s/round",
}


@dataclass(frozen=True)
class Table:
    """Text cells. The first ``labels`` columns say what was run; the others are figures."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int
    notes: Sequence[str]


def label_keys(groups: Sequence[Group]) -> list[str]:
    """Return the settings that label a row."""
    return differing_keys(groups) or ["attack_type", "defense_type"]


def row_label(group: Group, keys: Sequence[str]) -> str:
    """Describe a group in one line, by some of its settings."""
    return ", ".join(
        group.settings[key]
        if key in ("dataset", "model")
        else f"{_title(key)} {group.settings[key]}"
        for key in keys
        if key in group.settings
    )


def tabulate(groups: Sequence[Group]) -> Table:
    """Return a row for each group."""
    keys, names, published = label_keys(groups), _figure_names(groups), _published_names(groups)
    names += [name for name in published if name not in names]
    notes: dict[str, int] = {}
    rows = []
    for group in groups:
        remarks = _remarks(group)
        marks = sorted(notes.setdefault(remark, len(notes) + 1) for remark in remarks)
        paper = _published(group)
        rows.append(
            [
                *(group.settings.get(key, "–") for key in keys),
                *(_cell(*group.figure(name)) for name in names),
                *(_cell(paper.get(name), None) for name in published),
                _count(group),
                ", ".join(map(str, marks)),
            ]
        )
    header = [
        *map(_title, keys),
        *(TITLES.get(name, name.replace("asr", "ASR").replace("_", " ")) for name in names),
        *(f"paper {TITLES[name]}" for name in published),
        "seeds",
        "notes",
    ]
    if not notes:
        header, rows = header[:-1], [row[:-1] for row in rows]
    lines = [_caption(groups, keys, bool(published))]
    return Table(header, rows, len(keys), lines + [f"({n}) {text}" for text, n in notes.items()])


def markdown(table: Table) -> str:
    """Return the table in Markdown."""

    def escape(text: str) -> str:
        return re.sub(r"([\\`*|<>\[\]&]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))

    rule = ["---"] * table.labels + ["--:"] * (len(table.header) - table.labels)
    lines = [f"| {' | '.join(map(escape, row))} |" for row in (table.header, rule, *table.rows)]
    return "\n".join(lines) + "\n" + "".join(f"\n{escape(note)}\n" for note in table.notes)


def latex(table: Table) -> str:
    """Return a ``table`` environment that needs only the booktabs package."""

    def escape(text: str) -> str:
        text = " ".join(text.split())
        return unicode_to_latex(text, unknown_char_policy="unihex", unknown_char_warning=False)

    def line(row: Sequence[str]) -> str:
        # The braces stop a leading [ or * from being read as part of the last row's \\.
        return "{}" + " & ".join(map(escape, row)) + r" \\"

    return "\n".join(
        [
            r"\begin{table}",
            r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
            rf"\caption{{{escape(table.notes[0])}}}",
            rf"\begin{{tabular}}{{{'l' * table.labels}{'r' * (len(table.header) - table.labels)}}}",
            r"\toprule",
            line(table.header),
            r"\midrule",
            *map(line, table.rows),
            r"\bottomrule",
            r"\end{tabular}",
            *(rf"\par{{\footnotesize {escape(note)}}}" for note in table.notes[1:]),
            "\\end{table}\n",
        ]
    )


def spreadsheet(groups: Sequence[Group]) -> str:
    """Return CSV with numbers in columns of their own, and every setting that varies."""
    keys = label_keys(groups)
    every_key = sorted({key for group in groups for key in group.settings} - set(keys))
    keys += [key for key in every_key if len({group.settings.get(key) for group in groups}) > 1]
    names = [*_figure_names(groups), "train_seconds", "defense_seconds"]
    published = _published_names(groups)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    figures = [f"{name}_{part}" for name in names for part in ("mean", "std")]
    papers = [f"paper_{name}" for name in published]
    writer.writerow([*map(as_text, keys), *figures, *papers, "seeds", "missing", "notes"])
    for group in groups:
        numbers = [value for name in names for value in group.figure(name)]
        writer.writerow(
            [
                *(as_text(group.settings.get(key, "")) for key in keys),
                *(None if value is None else round(value, 4) for value in numbers),
                *map(_published(group).get, published),
                len(group.finished),
                len(group.results) - len(group.finished),
                as_text(" ".join(_remarks(group))),
            ]
        )
    return text.getvalue()


def _figure_names(groups: Sequence[Group]) -> list[str]:
    """Return the four headline figures and any further kinds of ASR, where some run has them."""
    summaries = [result.summary or {} for group in groups for result in group.results]
    found = {k for summary in summaries for k, v in summary.items() if isinstance(v, float)}
    extra = sorted(name for name in found if name.startswith(("asr_", "ma_")))
    final = ["final_ma", "final_asr"] * any(map(still_moving, summaries))
    return [
        name
        for name in ("ma", "asr", *final, *extra, "auc", "tpr_at_1", "far", "frr")
        if name in found
    ]


def _published(group: Group) -> dict[str, float]:
    return {name: value for result in group.results for name, value in result.published.items()}


def _published_names(groups: Sequence[Group]) -> list[str]:
    return [name for name in TITLES if any(name in _published(group) for group in groups)]


def _remarks(group: Group) -> list[str]:
    remarks = [
        remark
        for result in group.results
        for remark in (
            result.summary["cautions"]
            if result.summary
            else [f"Failed: {result.failure}"] * bool(result.failure)
        )
    ]
    for name in ("far", "frr", "auc"):
        counts = {result.summary.get(name) is None for result in group.results if result.summary}
        if len(counts) > 1:
            remarks.append(f"{TITLES[name]} leaves out the seeds that had no such upload to judge.")
    return list(dict.fromkeys(remarks))


def _count(group: Group) -> str:
    missing = Counter(
        "failed" if r.failure else "unfinished" for r in group.results if not r.summary
    )
    details = ", ".join(f"{count} {why}" for why, count in sorted(missing.items()))
    return f"{len(group.finished)} ({details})" if details else str(len(group.finished))


def _caption(groups: Sequence[Group], keys: Sequence[str], has_published: bool) -> str:
    main = ("dataset", "model", "attack_type", "defense_type", "comm_round")
    shared = row_label(groups[0], [key for key in main if key not in keys])
    return (
        f"{shared + '. ' if shared else ''}Per cent: mean ± standard deviation over seeds. "
        "FAR is poisoned uploads accepted; FRR is honest uploads rejected. "
        "TPR at 1 % is what the score would catch at an FRR of 1 %."
        + (" The paper's figures are from its own code and full settings." if has_published else "")
    )


def _title(key: str) -> str:
    return "rounds" if key == "comm_round" else key.removesuffix("_type")


def _cell(mean: float | None, deviation: float | None) -> str:
    if mean is None:
        return "–"
    return f"{mean:.2f}" if deviation is None else f"{mean:.2f} ± {deviation:.2f}"
