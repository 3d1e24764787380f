"""What a round costs on each backend, against the standalone engine.

    python benchmarks/backends.py [--stock-polling] [--only NAME] [key=value ...]

Time is taken from the end of the fifth round to the end of the last but two, so start-up is apart.
CPU time is the sum over every process of the run, with the broker and the store.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

BACKENDS = {
    "standalone": ("simulation", "sp"),
    "mpi": ("simulation", "MPI"),
    "silo-mpi": ("cross_silo", "MPI"),
    "silo-grpc": ("cross_silo", "GRPC"),
    "device": ("cross_device", "MQTT_S3_MNN"),
}
CLIENTS, WARM_UP = 10, 5
STOCK_POLLING = """
from fedml_filterfl.adapter import transport_patches
transport_patches.wait_in_qsize = lambda queue: None
transport_patches._probe_slowly = lambda comm: comm.Iprobe()
"""


def measure(words: list[str], rounds: int, folder: Path) -> tuple[float, float, float]:
    """Return the CPU seconds until the warm-up ends, and a round's CPU and wall seconds."""
    command = [sys.executable, "-m", "fedml_filterfl", "run", "demo", *words]
    command += [f"comm_round={rounds}", f"client_num_per_round={CLIENTS}", f"run_dir={folder}"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    output = subprocess.PIPE
    run = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)

    def played() -> int:
        table = folder / "decisions.csv"
        return table.read_bytes().count(b"\n") // CLIENTS if table.exists() else 0

    def after(round: int) -> tuple[int, float, float]:
        while (reached := played()) < round:
            if run.poll() is not None:
                sys.exit(run.communicate()[0].decode())
            time.sleep(0.01)
        cpu = sum(sum(p.cpu_times()[:2]) for p in (run, *run.children(recursive=True)))
        return reached, cpu, time.perf_counter()

    first, last = after(WARM_UP), after(rounds - 2)
    run.communicate()
    count, cpu, wall = (end - start for start, end in zip(first, last, strict=True))
    return first[1], cpu / count, wall / count


def main() -> None:
    """Print a table."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--only", action="append", choices=BACKENDS)
    parser.add_argument("--stock-polling", action="store_true", help="keep FedML's receive loops")
    options = parser.parse_args()
    print(f"{'':12}{'start, CPU s':>14}{'round, CPU ms':>15}{'round, wall ms':>16}")
    for name in options.only or BACKENDS:
        training_type, backend = BACKENDS[name]
        words = ["defense_type=none", "frequency_of_the_test=1000", "worker_num=2"]
        words += [*options.overrides, f"training_type={training_type}", f"backend={backend}"]
        with tempfile.TemporaryDirectory() as folder:
            if options.stock_polling:
                (plugin := Path(folder, "stock_polling.py")).write_text(STOCK_POLLING)
                words.append(f"plugins={plugin}")
            start, cpu, wall = measure(words, options.rounds, Path(folder, "run"))
        print(f"{name:12}{start:14.1f}{1000 * cpu:15.0f}{1000 * wall:16.0f}", flush=True)


if __name__ == "__main__":
    main()
