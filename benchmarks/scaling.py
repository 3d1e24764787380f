"""How a round's time and the peak memory grow with clients, uploads, classes and rounds.

    python benchmarks/scaling.py

Each row is a whole run on one thread, in a process of its own, on random 28×28 images.
"""

import contextlib
import io
import multiprocessing
import resource
import tempfile
import time

import psutil
import torch

import fedml_filterfl.adapter.standalone  # noqa: F401  (imported once, before the forks)
from fedml_filterfl import ImageData, load_config, register_dataset, run
from fedml_filterfl.runs.recorder import Recorder

BASE = {"dataset": "random", "partition_method": "homo", "comm_round": 3, "attack_type": "none"}
ONE_STEP = {"filterfl_paper_e1": 1, "filterfl_paper_e2": 1, "comm_round": 2}
ROWS = [
    *(
        (f"{n} clients", 10, {"client_num_in_total": n, "defense_type": "none", "comm_round": 20})
        for n in (100, 1000)
    ),
    *((f"`filterfl`, {n} uploads", 10, {"client_num_per_round": n}) for n in (10, 100)),
    *((f"`filterfl`, {n} classes", n, {}) for n in (100, 200)),
    ("`filterfl_paper`, 200 classes, 1 step", 200, {"defense_type": "filterfl_paper", **ONE_STEP}),
]
LONG = {
    "comm_round": 2000,
    "image_size": 12,
    "model": "lr",
    "client_num_per_round": 4,
    "epochs": 1,
    "attack_type": "badnets",
    "attack_epochs": 1,
    "attack_scale": 5,
    "filterfl_e1": 0,
    "filterfl_e2": 0,
    "filterfl_sharpen_steps": 1,
}


def measure(classes: int, settings: dict) -> tuple[list[float], list[float], float]:
    """Return the CPU seconds and the resident MiB after each round, and the peak MiB."""

    @register_dataset("random")
    def random_images(settings) -> ImageData:
        count = 64 * settings.client_num_in_total
        images = torch.randint(256, (count, 1, 28, 28), dtype=torch.uint8)
        labels = torch.arange(count) % classes
        return ImageData(images, labels, images[:classes], labels[:classes])

    seconds, memory, record = [], [], Recorder.record

    def noted(*arguments) -> None:
        record(*arguments)
        seconds.append(time.process_time())
        memory.append(psutil.Process().memory_info().rss / 2**20)

    Recorder.record = noted
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        run(load_config("mnist", BASE | settings | {"run_dir": folder}))
    return seconds, memory, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    """Print the table."""
    torch.set_num_threads(1)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print("| Case | CPU seconds a round | Peak MiB |\n|---|--:|--:|")
        for title, classes, settings in ROWS:
            seconds, _, peak = pool.apply(measure, (classes, settings))
            each = (seconds[-1] - seconds[0]) / (len(seconds) - 1)
            print(f"| {title} | {each:.2f} | {peak:.0f} |", flush=True)
        _, memory, _ = pool.apply(measure, (10, LONG))
        print(*(f"{memory[r - 1]:.0f} MiB after round {r}" for r in (100, 1000, 2000)), sep=", ")


if __name__ == "__main__":
    main()
