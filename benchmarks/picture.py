"""Draws the README's picture from two run folders: the same attack without and with FilterFL.

Usage: python benchmarks/picture.py UNDEFENDED DEFENDED docs/result.png
"""

import sys
from pathlib import Path
from statistics import NormalDist

from matplotlib.figure import Figure
from safetensors.numpy import load_file

from fedml_filterfl.runs.figures import BLUE, GREY, RED
from fedml_filterfl.runs.folder import RunFolder


def main(undefended: RunFolder, defended: RunFolder, out: str) -> None:
    figure = Figure(figsize=(10, 2.7), layout="constrained")
    curves, scores, trigger = figure.subplots(1, 3, width_ratios=[4, 4, 2.3])
    for folder, label, colour in ((undefended, "no defense", RED), (defended, "FilterFL", BLUE)):
        metrics = folder.table("metrics")
        curves.plot(metrics["round"], metrics["asr"], "o-", color=colour, label=label, markersize=3)
    curves.set_title("Attack success, per cent", size=10)

    for malicious, rows in defended.table("decisions").groupby("malicious"):
        label, colour = ("poisoned", RED) if malicious else ("honest", BLUE)
        scores.scatter(rows["round"], rows["score"], 8, colour, label=label, alpha=0.7, lw=0)
    threshold = NormalDist().inv_cdf(1 - defended.settings()["filterfl_false_alarm_rate"])
    scores.axhline(threshold, color=GREY, ls=":", label="threshold")
    scores.set_title("FilterFL's score for each upload", size=10)
    for axes in (curves, scores):
        axes.set_xlabel("round")
        axes.legend(frameon=False, fontsize=8, loc=(0.65, 0.48))
        axes.spines[["top", "right"]].set_visible(False)

    pictures = load_file(defended.path / "pictures.safetensors")
    trigger.imshow(pictures["Recovered triggers/images"][0, 0], cmap="gray")
    trigger.set_title(f"Recovered: class {pictures['Recovered triggers/classes'][0]}", size=10)
    trigger.set_axis_off()
    figure.savefig(out, dpi=120)


if __name__ == "__main__":
    main(RunFolder(Path(sys.argv[1])), RunFolder(Path(sys.argv[2])), sys.argv[3])
