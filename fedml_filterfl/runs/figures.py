"""The figures of one run. They use no pyplot, so they need no screen and touch no global state."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, MaxNLocator

BLUE, RED, GREY = "#0072b2", "#d55e00", "#767676"  # safe for colour-blind readers


def curves(metrics: pd.DataFrame) -> Figure:
    """Draw MA and ASR by round."""
    figure, axes = _by_round("per cent")
    for name, colour in (("ma", BLUE), ("asr", RED)):
        if metrics[name].count():
            marker = "o" if len(metrics) <= 50 else ""
            axes.plot(metrics["round"], metrics[name], color=colour, marker=marker, markersize=3)
            axes.lines[-1].set_label(name.upper())
    axes.set_ylim(-3, 103)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def scores(decisions: pd.DataFrame) -> Figure:
    """Draw every upload's score by round, marked by the truth and by the decision."""
    figure, axes = _by_round("score")
    scored = decisions.dropna(subset="score")
    for (malicious, excluded), rows in scored.groupby(["malicious", "excluded"]):
        axes.scatter(
            rows["round"],
            rows["score"],
            s=22 if malicious or excluded else 10,
            color=RED if malicious else BLUE,
            marker="x" if excluded else "o",
            alpha=0.9 if malicious or excluded else 0.4,
            linewidths=1.2 if excluded else 0,
            rasterized=len(rows) > 2000,
            label=f"{'poisoned' if malicious else 'honest'}, "
            f"{'excluded' if excluded else 'accepted'} ({len(rows)})",
        )
    if scored["score"].max() > 10 * abs(scored["score"].median()) > 0:
        axes.set_yscale("symlog", linthresh=float(abs(scored["score"].median())))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    return figure


def _by_round(quantity: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(8.5, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="round", ylabel=quantity)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e5e5e5")
    axes.set_axisbelow(True)
    return figure, axes
