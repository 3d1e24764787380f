"""CPU time and peak extra memory of each aggregation rule, on ResNet-18 uploads.

    python benchmarks/aggregation.py [--uploads 10 100] [--defenses krum median]

Each rule runs in a forked process (Linux only), which shares the uploads and has its own peak.
100 uploads take 4.2 GiB. FLTrust and DeepSight run their networks as little as they can.
"""

import argparse
import multiprocessing
import re
import time
from dataclasses import replace
from pathlib import Path

import hdbscan  # noqa: F401  (its import is no part of FLAME's cost)
import torch

from fedml_filterfl.core.registry import DEFENSES, MODELS
from fedml_filterfl.core.updates import Layout, snapshot
from fedml_filterfl.data.base import Share
from fedml_filterfl.defenses.base import FedAvg, Round, Setup
from fedml_filterfl.learning.training import Recipe
from fedml_filterfl.settings import Settings

RULES = (
    *("none", "krum", "median", "trimmed_mean", "rlr", "norm_diff_clipping", "weak_dp", "flame"),
    *("fltrust", "fldetector", "foolsgold", "deepsight", "multi_metrics", "alignins"),
    *("geo_median", "cclip"),
)
LEAST_NETWORK_WORK = {"fltrust": {"steps": 1}, "deepsight": {"samples": 1}}
SHAPE, CLASSES = (3, 32, 32), 10


def memory(field: str) -> int:
    """Return one of this process's memory figures, in bytes."""
    [kilobytes] = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def measure(name: str, setup: Setup, round: Round) -> None:
    """Aggregate once, and print a row of the table."""
    kind = FedAvg if name == "none" else DEFENSES[name]
    defense = kind(kind.Settings(**LEAST_NETWORK_WORK.get(name, {})), setup)
    if name == "fldetector":  # fill its history, so that it scores every client
        for number in range(1, 11):
            past = replace(round, uploads=round.uploads[number % 2 :][:1], clients=[0], shares=[1])
            defense.aggregate(replace(past, number=number, previous=round.uploads[number % 3]))
        defense.aggregate(replace(round, number=11))
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before, started = memory("VmRSS"), time.process_time()
    defense.aggregate(round)
    seconds, extra = time.process_time() - started, memory("VmHWM") - before
    size = sum(tensor.nbytes for upload in round.uploads for tensor in upload.values())
    cells = name, len(round.uploads), f"{seconds:.2f}", extra >> 20, f"{extra / size:.2f}"
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    """Measure every rule at every size."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--uploads", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--defenses", nargs="+", default=RULES)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = MODELS["resnet18"](SHAPE, CLASSES, Settings()).to(memory_format=torch.channels_last)
    previous, layout, uploads = snapshot(model), Layout.of(model), []
    root = Share(torch.rand(2, *SHAPE), torch.arange(2), torch.arange(2))
    Recipe(1, 2, 0.01).build_optimizer(model.parameters())  # PyTorch imports much on first use

    print("| Defense | Uploads | CPU seconds | Extra MiB | Copies of the uploads |")
    print("|---|--:|--:|--:|--:|", flush=True)
    for count in sorted(arguments.uploads):
        while len(uploads) < count:
            steps = {
                n: torch.empty_like(previous[n]).uniform_(-1e-3, 1e-3) for n in layout.parameters
            }
            uploads.append(previous | {n: step.add_(previous[n]) for n, step in steps.items()})
        setup = Setup(
            model, SHAPE, CLASSES, torch.device("cpu"), count, lambda _: Recipe(1, 2, 0.01), root
        )
        round = Round(12, previous, uploads, range(count), [1] * count, layout, torch.Generator())
        for name in arguments.defenses:
            child = multiprocessing.get_context("fork").Process(
                target=measure, args=(name, setup, round)
            )
            child.start()
            child.join()
            if child.exitcode:
                raise SystemExit(f"{name} failed")


if __name__ == "__main__":
    main()
