"""Our rounds beside those of stock FedML, Flower and pfl-research, on the same work.

    python benchmarks/peers.py --mnist DIR --cifar10 DIR [--width 16] [--gpu]

Every simulator gets the same first model, partition, clients in each round, epochs and tests. The
recipe is the one that stock FedML can do: plain SGD, averaged by sample count. The first round is a
warm-up. Each peer is installed into an environment of its own, which borrows this one's PyTorch.
"""

import argparse
import json
import os
import site
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import torch
from safetensors.torch import save_file

from fedml_filterfl import load_config
from fedml_filterfl.rounds.experiment import Experiment

HERE = Path(__file__).parent
# name: its script, and what to install for it; None runs it in this environment.
SIMULATORS = {
    "ours": ("ours.py", None),
    "ours + filterfl": ("ours.py", None),
    "ours in bfloat16": ("ours.py", None),
    "plain loop": ("plain_loop.py", None),
    "stock FedML": ("stock_fedml.py", None),
    "Flower": ("flower_app.py", "flwr[simulation]==1.42.0"),
    "pfl-research": ("pfl_app.py", "pfl==0.6.0"),
}
OVERRIDES = {
    "ours + filterfl": ["defense_type=filterfl"],
    "ours in bfloat16": ["mixed_precision=bfloat16"],
}
RECIPE = {
    "attack_type": "none",
    "defense_type": "none",
    "client_weighting": "samples",
    "momentum": 0,
    "weight_decay": 0,
    "lr_decay": 1,
    "learning_rate": 0.1,
}
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "RAY_USAGE_STATS_ENABLED": "0"}
TOLERANCE = {"mnist": 3, "cifar10": 10}
"""Points of accuracy. The simulators shuffle differently, and early CIFAR-10 rounds are noisy."""


def interpreter(folder: Path, requirement: str | None) -> Path:
    """Return the Python of an environment that has ``requirement``, made on first use."""
    if requirement is None:
        return Path(sys.executable)
    home = folder / requirement.partition("=")[0].partition("[")[0]
    python, done = home / "bin" / "python", home / "installed"
    if not done.exists():
        venv.create(home, with_pip=True)
        [packages] = home.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        install = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", requirement]
        subprocess.run(install, check=True)
        done.touch()
    return python


def write_job(folder: Path, settings: dict) -> None:
    """Save the data, the first model and each round's clients, as our own run would have them."""
    experiment = Experiment.load(load_config("mnist", settings | {"run_dir": str(folder / "plan")}))
    task, cohorts = experiment.task, []
    with experiment.serve() as (server, _):
        while not server.finished:
            server.open_round()
            cohorts.append([assignment.client for assignment in server.assignments])
        server.finish = lambda: None
    first = task.clients[0]
    tensors = {f"model/{name}": tensor for name, tensor in task.model.state_dict().items()}
    tensors |= {f"rows/{client}": data.rows for client, data in enumerate(task.clients)}
    tensors |= {"train_images": first.images, "train_labels": first.labels}
    tensors |= {"test_images": task.test_images, "test_labels": task.test_labels}
    tensors |= {"mean": task.model.pixel_mean.flatten(), "std": task.model.pixel_std.flatten()}
    plain = {
        name: t.cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()
    }
    save_file(plain, folder / "job.safetensors")
    job = {"settings": settings, "cohorts": cohorts, "augment": first.augment is not None}
    (folder / "job.json").write_text(json.dumps(job))


def measure(name: str, python: Path, folder: Path) -> dict:
    """Run one simulator; return its seconds a round and its last accuracy."""
    script, result = HERE / "simulators" / SIMULATORS[name][0], folder / "result.json"
    result.unlink(missing_ok=True)
    paths = os.pathsep.join(str(path.resolve()) for path in (script.parent, HERE.parent))
    environment = (
        os.environ | QUIET | {"JOB": str(folder), "PYTHONPATH": paths, "HOME": str(folder)}
    )
    command = [python, script.resolve(), *OVERRIDES.get(name, [])]
    run = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    if not result.exists():
        sys.exit(f"{name} failed:\n{run.stdout[-2000:]}{run.stderr[-4000:]}")
    return json.loads(result.read_text())


def main() -> None:
    """Print a table for each data set. Exit with 1 if an accuracy disagrees with ours."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--mnist", type=Path, metavar="DIR")
    parser.add_argument("--cifar10", type=Path, metavar="DIR")
    parser.add_argument("--width", type=int, default=16, help="of the ResNet-8; the paper's is 128")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5, help="timed ones; the last ends in a test")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--only", action="append", choices=SIMULATORS, help="beside ours")
    parser.add_argument("--environments", type=Path, default=Path("runs/peers"), metavar="DIR")
    options = parser.parse_args()
    names = list(dict.fromkeys(["ours", *(options.only or SIMULATORS)]))
    pythons = {
        name: interpreter(options.environments.absolute(), SIMULATORS[name][1]) for name in names
    }

    models = {"mnist": {}, "cifar10": {"model": "resnet8", "model_width": options.width}}
    agreed = True
    for dataset, model in models.items():
        if not (data := getattr(options, dataset)):
            continue
        rounds = 1 + options.rounds
        settings = RECIPE | model | {"dataset": dataset, "data_cache_dir": str(data.resolve())}
        settings |= {"comm_round": rounds, "frequency_of_the_test": rounds}
        settings |= {"batch_size": options.batch_size, "using_gpu": options.gpu}
        settings |= {"defense_device": "cuda" if options.gpu else "cpu"}
        with tempfile.TemporaryDirectory() as folder:
            write_job(Path(folder), settings)
            print(f"\n| {dataset} | Seconds a round | Against ours | Accuracy |\n|---|--:|--:|--:|")
            results = {}
            for name, python in pythons.items():
                result = results[name] = measure(name, python, Path(folder))
                ratio = result["seconds"] / results["ours"]["seconds"]
                agrees = abs(result["accuracy"] - results["ours"]["accuracy"]) <= TOLERANCE[dataset]
                agreed &= agrees
                cells = f"{result['seconds']:.2f} | {ratio:.2f} | {result['accuracy']:.1f}"
                print(f"| {name} | {cells}{'' if agrees else ' (disagrees)'} |", flush=True)
    sys.exit(not agreed)


if __name__ == "__main__":
    main()
