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
