"""An algorithm whose results change needs a new ``revision``, or its old runs would be averaged in.

revisions.json has the length of the step that two tiny rounds take under each. One that it lacks
is not checked. After a new revision, the failure prints the line to put there.
"""

import json
from pathlib import Path

import pytest

from fedml_filterfl.core.registry import ATTACKS, DEFENSES
from fedml_filterfl.core.updates import Layout
from fedml_filterfl.runs.identity import REVISION
from tests.defenses.test_against_attacks import play, task

KNOWN = json.loads(Path(__file__).with_name("revisions.json").read_text())


def step(name):
    attacking = name in ATTACKS.names()
    server, _ = play(
        **{"attack_type": "badnets"} | {"attack_type" if attacking else "defense_type": name}
    )
    layout = Layout.of(task().model)
    length = (layout.flatten(server.weights) - layout.flatten(task().model.state_dict())).norm()
    return f"{REVISION}.{(ATTACKS if attacking else DEFENSES)[name].revision}", float(length)


@pytest.mark.parametrize("name", KNOWN)
def test_results_change_only_with_a_revision(name):
    revision, length = step(name)
    line = f'"{name}": {json.dumps([revision, round(length, 6)])}'
    assert revision == KNOWN[name][0], f"put this in revisions.json: {line}"
    assert length == pytest.approx(KNOWN[name][1], rel=0.005), "raise the algorithm's revision"
