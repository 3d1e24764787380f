"""Plugins load as a Python user expects."""

from pathlib import Path

import pytest

from fedml_filterfl import InputError, load_config, register_model, run
from fedml_filterfl.core.registry import MODELS
from tests.support import command

PLUGIN = """\
import shared_width
from fedml_filterfl import register_model

@register_model("{name}")
def model(shape, classes, settings):
    return {value}, shared_width.WIDTH
"""


def write(folder, name="edited", value=1, width=4):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "m.py").write_text(PLUGIN.format(name=name, value=value))
    Path(folder, "shared_width.py").write_text(f"WIDTH = {width}")
    return f"{folder}/m.py"


def loaded(plugin, name="edited"):
    load_config("demo", {"plugins": plugin, "model": name})
    return MODELS[name](None, None, None)


def test_an_edit_to_a_plugin_or_its_helper_takes_effect_at_once():
    assert loaded(write("a")) == (1, 4)
    assert loaded(write("a", value=2)) == (2, 4)
    assert loaded(write("a", value=2, width=5)) == (2, 5)
    with pytest.raises(InputError, match="unknown model 'edited'"):
        loaded(write("a", name="renamed"))


def test_each_folder_has_its_own_helper_and_the_named_plugin_wins():
    first, second = write("a"), write("b", width=9)
    assert [loaded(plugin) for plugin in (first, second, first)] == [(1, 4), (1, 9), (1, 4)]
    with pytest.raises(InputError, match="both register the model 'edited'"):
        loaded([first, second])


def test_a_run_uses_the_plugin_of_its_own_config():
    config = load_config("demo", {"plugins": write("a"), "model": "edited"})
    Path("a/m.py").write_text("raise KeyError('edited since')")
    with pytest.raises(InputError, match="edited since"):
        run(config)


def test_a_user_may_redefine_their_own_names_but_not_ours():
    for value in (1, 2):
        register_model("cell")(lambda *_, value=value: value)
    assert MODELS["cell"]() == 2
    with pytest.raises(InputError, match="already taken"):
        register_model("cnn")(lambda *_: None)


def test_a_plugin_consists_of_what_it_reads_and_not_of_the_script_that_loads_it():
    """PyTorch reads its caller's source as it is first imported."""
    Path("table.txt").write_text("1")
    Path("m.py").write_text("import torch\nopen('table.txt').read()")
    Path("script.py").write_text(
        "from fedml_filterfl.core.plugins import load_plugins, plugin_files\n"
        "load_plugins(['m.py'])\n"
        "print(*sorted({path.name for path in plugin_files(['m.py'])}))"
    )
    assert command("python", "script.py").stdout == "m.py table.txt\n"
