from unittest.mock import MagicMock, create_autospec

import pytest
import wandb
from tensorboardX.proto.event_pb2 import Event

from fedml_filterfl import run
from tests.support import tiny_config


def events(folder):
    """Read TensorBoard's records: a length and its checksum, an event and its checksum."""
    for file in sorted(folder.iterdir()):
        rest = file.read_bytes()
        while rest:
            size = int.from_bytes(rest[:8], "little")
            yield Event.FromString(rest[12 : 12 + size])
            rest = rest[16 + size :]


def test_tensorboard_gets_the_metrics():
    folder = run(tiny_config(enable_tensorboard=True))
    logged = [
        (event.step, value.simple_value)
        for event in events(folder.path / "tensorboard")
        for value in event.summary.value
        if value.tag == "ma"
    ]
    assert logged == list(folder.table("metrics")[["round", "ma"]].itertuples(index=False))


def test_weights_and_biases_gets_the_metrics_and_the_settings(monkeypatch):
    """Its client is a mock, so that nothing leaves the machine."""
    init = create_autospec(wandb.init, return_value=MagicMock())
    monkeypatch.setattr(wandb, "init", init)
    run(tiny_config())
    init.assert_not_called()

    folder = run(tiny_config(enable_wandb=True, wandb_project="backdoors", wandb_key="secret"))
    given = init.call_args.kwargs
    assert given["project"] == "backdoors"
    assert given["config"]["comm_round"] == folder.summary()["rounds"]
    assert "secret" not in repr(given) + (folder.path / "config.yaml").read_text()
    logged = [(c.kwargs["step"], c.args[0]["ma"]) for c in init.return_value.log.call_args_list]
    rows = folder.table("metrics")[["round", "ma"]].itertuples(index=False)
    assert logged == [(round, pytest.approx(ma)) for round, ma in rows]
