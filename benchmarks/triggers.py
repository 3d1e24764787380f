"""Draws what ``filterfl`` generated and recovered in some runs, beside each run's true trigger.

Usage: python benchmarks/triggers.py docs/triggers.png RUN_FOLDER...
"""

import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file

from fedml_filterfl import load_config
from fedml_filterfl.core.serialisation import unpack
from fedml_filterfl.core.updates import unnest
from fedml_filterfl.defenses.filterfl.probe import picture
from fedml_filterfl.rounds.experiment import Experiment

ROWS = ("generated sample", "true trigger", "recovered trigger")


def column(folder: Path) -> list[tuple[torch.Tensor, str]]:
    """Return a run's pictures with their titles. The recovered trigger is the best that it kept."""
    experiment = Experiment.load(load_config(folder))
    settings, adversary = experiment.config.settings, experiment.adversary
    state, _ = unpack((folder / "checkpoint.safetensors").read_bytes())
    adversary.load_state_dict(unnest("attack", state))
    plain = experiment.task.model.pixel_mean.expand(1, *experiment.task.shape).clone()
    kept = unnest("defense/shown", state)
    sample = load_file(folder / "pictures.safetensors")["Generated samples/images"][0]
    return [
        (sample, f"{settings.dataset}, {settings.attack_type}"),
        (picture(adversary.trigger.stamp(plain) - plain)[0], f"class {settings.attack_target[0]}"),
        (picture(kept["triggers"])[0], f"class {int(kept['classes'][0])}"),
    ]


def main(out: str, *folders: str) -> None:
    figure = Figure(figsize=(1.5 * len(folders), 4.9), layout="constrained")
    grid = figure.subplots(len(ROWS), len(folders), squeeze=False)
    for cells, folder in zip(grid.T, folders, strict=True):
        for axes, (image, title) in zip(cells, column(Path(folder)), strict=True):
            axes.imshow(image.expand(3, -1, -1).permute(1, 2, 0))
            axes.set(xticks=[], yticks=[])
            axes.set_title(title, size=8)
    for axes, label in zip(grid[:, 0], ROWS, strict=True):
        axes.set_ylabel(label, size=9)
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
