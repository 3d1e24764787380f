"""The figures of a study."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedml_filterfl.runs.figures import BLUE, GREY, RED
from fedml_filterfl.runs.summary import ranked_scores
from fedml_filterfl.studies.results import Group, Result
from fedml_filterfl.studies.tables import TITLES, label_keys, row_label

MAX_PANELS = 48


@dataclass(frozen=True)
class Drawing:
    """A figure, its file name without the extension, and a caption that starts with a heading."""

    name: str
    caption: str
    figure: Figure


def draw(groups: Sequence[Group]) -> Iterator[Drawing]:
    """Yield each figure that the finished runs have data for."""
    keys = label_keys(groups)
    labelled = {row_label(group, keys): group for group in groups if group.finished}
    if not labelled:
        return
    yield _heat_map(list(labelled.values()), keys)
    yield from _curves({label: g for label, g in labelled.items() if "replay_of" not in g.settings})
    yield from _scores(labelled)
    yield from _label_mix(list(labelled.values()))


def _heat_map(groups: Sequence[Group], keys: Sequence[str]) -> Drawing:
    """Defenses down, and attacks, with whatever else differs, across."""
    names = {name for group in groups for name in group.settings["defense_type"].split(", ")}
    down = ["defense_type", *(k for k in keys if k.startswith(tuple(f"{n}_" for n in names)))]
    across = ["attack_type", *(key for key in keys if key not in (*down, "attack_type"))]
    cells = {(row_label(g, down), row_label(g, across)): g for g in groups}
    rows, columns = (list(dict.fromkeys(cell[side] for cell in cells)) for side in (0, 1))
    width, height = min(60, 4 + 0.7 * len(columns)), min(60, 2 * (1.6 + 0.3 * len(rows)))
    figure = Figure(figsize=(max(width, 6), height), layout="constrained")
    shown = ("tpr_at_1", "auc") if all("replay_of" in g.settings for g in groups) else ("asr", "ma")
    for axes, name, colours in zip(figure.subplots(2), shown, ("Oranges", "Blues"), strict=True):
        values = np.full((len(rows), len(columns)), np.nan)
        for (row, column), group in cells.items():
            if (mean := group.figure(name)[0]) is not None:
                y, x = rows.index(row), columns.index(column)
                values[y, x] = mean
                colour = "white" if mean > 60 else "black"
                axes.text(x, y, f"{mean:.1f}", ha="center", va="center", color=colour, size=9)
        axes.imshow(values, cmap=colours, vmin=0, vmax=100, aspect="auto")
        axes.set_title(f"{TITLES[name]}, per cent", size=10)
        axes.set_yticks(range(len(rows)), [_wrap(r.removeprefix("defense "), 40) for r in rows])
        labels = [_wrap(column.removeprefix("attack "), 24) for column in columns]
        axes.set_xticks(range(len(columns)), labels, rotation=30, ha="right", size=9)
    return Drawing("heatmap", "Attacks against defenses. Means over seeds.", figure)


def _curves(labelled: dict[str, Group]) -> Iterator[Drawing]:
    caption = "MA and ASR by round. The mean, and the range over seeds."
    for drawing, panels in _panels("curves", caption, list(labelled), "round", "per cent"):
        for label, axes in panels:
            metrics = pd.concat(r.folder.table("metrics") for r in labelled[label].finished)
            for name, colour in (("ma", BLUE), ("asr", RED)):
                by_round = metrics.groupby("round")[name].agg(["mean", "min", "max"]).dropna()
                marker = "o" if len(by_round) < 3 else ""
                axes.plot(by_round["mean"], color=colour, marker=marker, label=name.upper())
                axes.fill_between(
                    by_round.index, by_round["min"], by_round["max"], color=colour, alpha=0.2, lw=0
                )
            axes.set_ylim(-3, 103)
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        panels[0][1].legend(frameon=False, fontsize=8)
        yield drawing


def _scores(labelled: dict[str, Group]) -> Iterator[Drawing]:
    from sklearn.metrics import auc, roc_curve

    tables = {
        label: ranked_scores(
            pd.concat([r.folder.table("decisions") for r in group.finished], ignore_index=True)
        )
        for label, group in labelled.items()
    }
    scored = {label: table for label, table in tables.items() if len(table)}
    caption = "Client scores. Honest and poisoned uploads, over all rounds and seeds."
    for drawing, panels in _panels("scores", caption, list(scored), "score", "uploads"):
        for label, axes in panels:
            table = scored[label][np.isfinite(scored[label]["score"])]
            bins = np.histogram_bin_edges(table["score"], 30)
            for malicious, colour, name in ((0, BLUE, "honest"), (1, RED, "poisoned")):
                counts, _ = np.histogram(table["score"][table["malicious"] == malicious], bins)
                axes.stairs(counts, bins, fill=True, color=colour, alpha=0.6, label=name)
            axes.set_yscale("symlog", linthresh=1)
        panels[0][1].legend(frameon=False, fontsize=8)
        yield drawing

    mixed = [label for label, table in scored.items() if table["malicious"].nunique() == 2]
    caption = "ROC. What each threshold on the score would reject. The dot is what the defense did."
    for drawing, panels in _panels(
        "roc", caption, mixed, "honest rejected, %", "poisoned rejected, %"
    ):
        for label, axes in panels:
            table = scored[label]
            false, true, _ = roc_curve(table["malicious"], table["rank"])
            axes.plot([0, 100], [0, 100], color=GREY, ls=":", lw=1)
            axes.plot(100 * false, 100 * true, color=BLUE)
            axes.plot(*(100 * table.groupby("malicious")["excluded"].mean()), "o", color=RED)
            axes.text(98, 4, f"AUC {auc(false, true):.3f}", ha="right", size=9)
        yield drawing


def _label_mix(groups: Sequence[Group]) -> Iterator[Drawing]:
    """One panel for each way of sharing out the data, from its first run."""
    keys = ("dataset", "partition_method", "partition_alpha", "client_num_in_total")
    firsts: dict[str, list[Result]] = defaultdict(list)
    for group in groups:
        for run in group.finished:
            if (run.folder.path / "clients.csv").is_file():
                firsts[row_label(group, keys)].append(run)
    tables = {
        f"{label}, seed {runs[0].settings['random_seed']}": runs[0].folder.table("clients")
        for label, runs in firsts.items()
    }
    caption = "Label mix. Each client's training images, with a colour for each class."
    for drawing, panels in _panels("labels", caption, list(tables), "client", "images", across=1):
        for label, axes in panels:
            counts = tables[label].filter(like="class_").to_numpy()
            tops = counts.cumsum(1)
            palette = colormaps["tab10" if counts.shape[1] <= 10 else "tab20"]
            for index, (top, count) in enumerate(zip(tops.T, counts.T, strict=True)):
                axes.stairs(top, baseline=top - count, fill=True, color=palette(index % palette.N))
            axes.set(xlim=(0, len(counts)), ylim=(0, None))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        yield drawing


def _panels(
    name: str, caption: str, labels: Sequence[str], x: str, y: str, across: int = 4
) -> Iterator[tuple[Drawing, list[tuple[str, Any]]]]:
    """Yield figures of titled, empty panels: as many figures as the labels need."""
    for page, start in enumerate(range(0, len(labels), MAX_PANELS)):
        part = labels[start : start + MAX_PANELS]
        columns = min(across, len(part))
        rows = math.ceil(len(part) / columns)
        width = 9.0 if across == 1 else max(4.5, 2.6 * columns)
        figure = Figure(figsize=(width, 0.5 + 2.2 * rows), layout="constrained")
        panels = [(label, figure.add_subplot(rows, columns, i + 1)) for i, label in enumerate(part)]
        for label, axes in panels:
            axes.set_title(_wrap(label, 128 // across), size=9)
            axes.spines[["top", "right"]].set_visible(False)
            axes.tick_params(labelsize=8)
        figure.supxlabel(x, size=10)
        figure.supylabel(y, size=10)
        yield Drawing(f"{name}-{page + 1}" if page else name, caption, figure), panels


def _wrap(text: str, width: int) -> str:
    """Break a label into lines, and keep matplotlib from reading ``$`` as mathematics."""
    return textwrap.fill(text, width).replace("$", r"\$")
