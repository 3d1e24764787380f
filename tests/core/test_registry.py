import os
import shutil

from tests.support import ROOT, command

DEFENSE = """\
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.defenses.base import FedAvg


@register_defense("newcomer")
class Newcomer(FedAvg):
    pass
"""


def test_a_new_defense_is_one_file(tmp_path):
    package = shutil.copytree(ROOT / "fedml_filterfl", tmp_path / "fedml_filterfl")
    (package / "defenses" / "any_name.py").write_text(DEFENSE)
    words = ["run", "demo", "defense_type=newcomer", "model=lr", "comm_round=1"]
    result = command(
        "python", "-m", "fedml_filterfl", *words, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert "digits-badnets-newcomer" in result.stdout, result.stderr
