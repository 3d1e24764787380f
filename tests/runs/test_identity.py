"""A run's identity follows the contents that it reads, and never their paths."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from fedml_filterfl import InputError, Trigger, load_config, register_attack, run
from fedml_filterfl.defenses.median import Median
from fedml_filterfl.runs.inputs import Identifier
from fedml_filterfl.studies.study import expand
from fedml_filterfl.studies.sweep import state
from tests.support import command, invoke

PLUGIN = """\
import numpy, safetensors.torch, torch
from pathlib import Path
from fedml_filterfl import ImageData, Options, Trigger
from fedml_filterfl import register_attack, register_dataset, register_model
HERE = Path(__file__).parent
LEVEL = float((HERE / "level.txt").read_text())

@register_model("mine")
def mine(shape, classes, settings):
    from helper import WIDTH
    model = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(432, WIDTH), torch.nn.Linear(WIDTH, classes)
    )
    model[2].bias.data = safetensors.torch.load_file(HERE / "bias.safetensors")["bias"]
    return model

@register_attack("spot")
class Spot(Trigger):
    class Settings(Options):
        note: str = ""

    def __init__(self, settings, goal):
        super().__init__(settings, goal)
        self.side = int(numpy.load(HERE / "side.npy"))

    def stamp(self, images):
        images[..., : self.side, : self.side] = LEVEL
        return images

@register_dataset("drawn")
def drawn(settings):
    images, labels = torch.rand(60, 3, 12, 12), torch.arange(60) % 3
    return ImageData(images[:40], labels[:40], images[40:], labels[40:])
"""
BASE = {
    "dataset": "image_folder",
    "partition_method": "homo",
    "client_num_in_total": 4,
    "client_num_per_round": 3,
    "comm_round": 1,
    "attack_target": 0,
    "defense_type": "none",
}


def picture(path, seed, side=12):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(255, size=(side, side, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)


def first_model(path, value):
    save_file({"output.weight": torch.full((3, 432), value), "output.bias": torch.zeros(3)}, path)


@pytest.fixture
def home(tmp_path):
    home = tmp_path / "home"
    for index in range(36):
        picture(
            home / "d" / ("train", "test")[index > 23] / "abc"[index % 3] / f"{index}.png", index
        )
    picture(home / "patch.png", 0, 3)
    first_model(home / "first.safetensors", 0.0)
    save_file({"bias": torch.zeros(3)}, home / "bias.safetensors")
    np.save(home / "side.npy", 2)
    for name, text in (("p.py", PLUGIN), ("helper.py", "WIDTH = 4"), ("level.txt", "1")):
        (home / name).write_text(text)
    (home / "note.txt").write_text("a")
    return home


def with_files(home):
    named = {"initial_model": home / "first.safetensors", "badnets_image": home / "patch.png"}
    return BASE | named | {"model": "lr", "data_cache_dir": home / "d"}


def with_plugin(home):
    named = {"plugins": str(home / "p.py"), "spot_note": str(home / "note.txt")}
    return BASE | named | {"model": "mine", "attack_type": "spot", "data_cache_dir": home / "d"}


def with_folder(home):
    values = {"defense_type": "indicator", "indicator_samples": 6, "indicator_epochs": 1}
    return (
        with_files(home)
        | values
        | {"indicator_images": shutil.copytree(home / "d", home / "o", dirs_exist_ok=True)}
    )


def swap_classes(home):
    for old, new in ("ax", "ba", "xb"):
        (home / "d/train" / old).rename(home / "d/train" / new)


CHANGES = {
    "classes": (with_files, swap_classes, "the data"),
    "one image": (with_files, lambda h: picture(h / "d/train/a/0.png", 99), "the data"),
    "first model": (
        with_files,
        lambda h: first_model(h / "first.safetensors", 0.1),
        "initial_model",
    ),
    "trigger": (with_files, lambda h: picture(h / "patch.png", 1, 3), "badnets_image"),
    "folder": (with_folder, lambda h: picture(h / "o/new.png", 1), "indicator_images"),
    "plugin": (with_plugin, lambda h: (h / "p.py").write_text(PLUGIN + "#"), "plugin"),
    "helper": (with_plugin, lambda h: (h / "helper.py").write_text("WIDTH = 5"), "plugin"),
    "read on import": (with_plugin, lambda h: (h / "level.txt").write_text("0"), "plugin"),
    "read by the attack": (with_plugin, lambda h: np.save(h / "side.npy", 3), "plugin"),
    "read by the model": (
        with_plugin,
        lambda h: save_file({"bias": torch.ones(3)}, h / "bias.safetensors"),
        "plugin",
    ),
    "named as text": (with_plugin, lambda h: (h / "note.txt").write_text("b"), "spot_note"),
}


def report(*folders):
    assert invoke("report", *folders, "--out", "report").exit_code == 0
    return list(csv.DictReader(Path("report/table.csv").read_text().splitlines()))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_anything_that_is_read_makes_another_run(home, name):
    values, change, culprit = CHANGES[name]
    Path("study.yaml").write_text("base: demo")
    [planned] = expand(Path("study.yaml"), Path("out"), values(home))
    folder = run(planned.config)
    assert [state(r) for r in expand(Path("study.yaml"), Path("out"), values(home))] == ["finished"]
    change(home)
    assert [state(r) for r in expand(Path("study.yaml"), Path("out"), values(home))] == ["new"]
    for rounds in (1, 2):
        again = load_config("demo", values(home) | {"run_dir": folder.path, "comm_round": rounds})
        with pytest.raises(InputError, match=f"{culprit}.* has changed"):
            run(again, resume=True)


@pytest.mark.parametrize("values", [with_files, with_plugin])
def test_where_the_files_lie_does_not_count(home, values):
    Path("study.yaml").write_text("base: demo")
    [planned] = expand(Path("study.yaml"), Path("out"), values(home))
    folder, moved = run(planned.config), values(home.rename("elsewhere").absolute())
    assert [state(r) for r in expand(Path("study.yaml"), Path("out"), moved)] == ["finished"]
    other = run(load_config("demo", moved | {"random_seed": 1}))
    assert [row["seeds"] for row in report(folder.path, other.path)] == ["2"]
    longer = load_config("demo", moved | {"run_dir": folder.path, "comm_round": 2})
    assert run(longer, resume=True).summary()["rounds"] == 2


def test_a_report_keeps_other_data_apart_and_names_it(home):
    first = run(load_config("demo", with_files(home)))
    swap_classes(home)
    data = (home / "d").rename(home / "写真")
    second = run(load_config("demo", with_files(home) | {"random_seed": 1, "data_cache_dir": data}))
    result = command("filterfl", "report", first.path, second.path)
    assert result.stderr.startswith("Note: the figures' font") and result.stderr.count("\n") == 1
    rows = report(first.path, second.path)
    assert [(row["data"].split()[0], row["seeds"]) for row in rows] == [("d", "1"), ("写真", "1")]


def test_data_that_follows_the_seed_is_still_averaged_over_seeds(home):
    values = with_plugin(home) | {"dataset": "drawn"}
    folders = [run(load_config("demo", values | {"random_seed": seed})).path for seed in (0, 1, 2)]
    assert [row["seeds"] for row in report(*folders)] == ["3"]


def test_runs_of_another_revision_are_kept_apart_and_one_that_spans_both_says_so(home, monkeypatch):
    values = with_files(home) | {"defense_type": "median"}
    old = run(load_config("demo", values))
    monkeypatch.setattr(Median, "revision", 2)
    new = run(load_config("demo", values | {"random_seed": 1}))
    assert [row["median_revision"] for row in report(old.path, new.path)] == ["1", "2"]
    run(load_config("demo", values | {"run_dir": old.path, "comm_round": 2}), resume=True)
    assert "median_revision is 1+2" in old.summary()["cautions"][-1]


def test_a_definition_in_a_notebook_counts_with_the_constants_that_it_uses(home):
    def identity(level, line="images * LEVEL"):
        cell = {"__name__": "__main__", "Trigger": Trigger, "LEVEL": level}
        exec(f"class Dim(Trigger):\n    def stamp(self, images):\n        return {line}", cell)
        register_attack("dim")(cell["Dim"])
        return Identifier()(load_config("demo", with_files(home) | {"attack_type": "dim"})).digest()

    assert identity(0.5) == identity(0.5) != identity(0.6) != identity(0.6, "images + LEVEL")


def test_extending_a_run_of_a_sweep_leaves_the_sweep_its_own(home):
    Path("study.yaml").write_text("{base: demo, grid: {random_seed: [0, 1]}}")
    words = ["sweep", "study.yaml", *(f"{k}={v}" for k, v in with_files(home).items())]
    assert command("filterfl", *words).returncode == 0
    [first] = Path("runs/study").glob("*-seed0-*")
    assert invoke("run", first, "--resume", "comm_round=3").exit_code == 0
    rows = report("runs/study")
    assert [(row["comm_round"], row["seeds"]) for row in rows] == [("1", "2"), ("3", "1")]
    assert "2 already finished" in invoke(*words).stderr
