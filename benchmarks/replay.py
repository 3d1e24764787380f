"""Times replays of 200 uploads of a narrow ResNet-8, beside the run that recorded them.

Usage: python benchmarks/replay.py CIFAR10_DIR

Prints CSV. A client holds about 50 images, as a defense's cost does not depend on their number.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUN = (
    "run mnist dataset=cifar10 model=resnet8 model_width=8 client_num_in_total=1000 "
    "frequency_of_the_test=20 record_uploads=true"
)
REPLAYS = (("filterfl", 20), ("flame", 20), ("multikrum", 20), ("multikrum", 2))


def measure(label: str, words: list[str], defense: str, rounds: int, folder: Path) -> None:
    """Run a command on one thread, and print its row."""
    keys = [f"defense_type={defense}", f"comm_round={rounds}", f"run_dir={folder}"]
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "fedml_filterfl", *words, *keys],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    wall = time.perf_counter() - start
    if status:
        sys.exit(f"the {label} with {defense} failed")
    seconds = json.loads((folder / "summary.json").read_text())["seconds"]
    figures = f"{seconds['defense']:.1f},{seconds['total']:.1f},{wall:.1f}"
    print(f"{label},`{defense}`,{10 * rounds},{figures},{usage.ru_maxrss >> 10}", flush=True)


def main(data: str) -> None:
    """Record once, then replay."""
    print("Command,Defense,Uploads,Defense: seconds,First round to summary,With start-up,Peak MiB")
    with tempfile.TemporaryDirectory() as scratch:
        recorded = Path(scratch, "recorded")
        measure("run", [*RUN.split(), f"data_cache_dir={data}"], "filterfl", 20, recorded)
        for index, (defense, rounds) in enumerate(REPLAYS):
            measure("replay", ["replay", str(recorded)], defense, rounds, Path(scratch, str(index)))


if __name__ == "__main__":
    main(*sys.argv[1:])
