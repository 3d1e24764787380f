"""Cross-silo over a broker and a store that the user runs. ``test_agreement`` has local ones."""

import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedml_filterfl import InputError, RunFailed, run
from fedml_filterfl.adapter.mqtt_transport import _Mailbox
from fedml_filterfl.cluster import services
from fedml_filterfl.cluster.addresses import free_ports
from fedml_filterfl.cluster.children import Children
from fedml_filterfl.settings.services import MQTT_KEY, S3_KEY
from tests.backends import REMEMBERING, need_services, remembering, results, with_fault
from tests.support import BIN, tiny_config, tiny_file

need_services()
SILOS = {"training_type": "cross_silo", "backend": "MQTT_S3", "worker_num": 1}
SILOS |= {"federated_optimizer": "FedProx", "start_timeout": 240}


@pytest.fixture(scope="module")
def own():
    with Children() as children:
        access = services.start_services(children)
        store = services.open_store(access)
        keys = {MQTT_KEY: access.broker.for_fedml(), S3_KEY: access.bucket.model_dump()}
        yield SimpleNamespace(
            access=access,
            keys=SILOS | keys | {"run_id": 7},
            broker=children._processes["Mosquitto"],
            objects=lambda: store.client.list_objects_v2(Bucket=services.BUCKET)["KeyCount"],
        )


@contextmanager
def started(rank, own, folder, fault=""):
    words = [BIN / "filterfl", "run", tiny_file(folder, **REMEMBERING, **own.keys), f"rank={rank}"]
    with subprocess.Popen(
        words, env=with_fault(fault), stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
            process.wait(240)
        finally:
            process.kill()


def test_a_dead_silo_ends_the_run_which_then_resumes_as_if_whole(own, tmp_path):
    config = remembering(tmp_path / "run", **own.keys, rank=0)
    with (
        started(1, own, tmp_path, "client:3:kill"),
        pytest.raises(RunFailed, match="silo 1 stopped"),
    ):
        run(config)
    with started(1, own, tmp_path) as process:
        assert "Waiting for the server" in process.stderr.readline()
        folder = run(config, resume=True)
    assert process.returncode == 0
    assert results(folder.path) == results(
        run(remembering(None, federated_optimizer="FedProx")).path
    )
    assert own.objects() == 0
    password = own.access.bucket.cn_s3_sak.encode()
    assert not any(password in file.read_bytes() for file in folder.path.iterdir())


def test_a_dead_server_ends_its_silo(own, tmp_path):
    with (
        started(0, own, tmp_path, "server:2:kill"),
        pytest.raises(RunFailed, match="the server stopped: its connection to the broker broke"),
    ):
        run(remembering(None, **own.keys, rank=1))


def test_services_that_refuse_us_are_named_before_training(own):
    wrong = {MQTT_KEY: own.keys[MQTT_KEY] | {"MQTT_PWD": "wrong"}}
    wrong[S3_KEY] = own.keys[S3_KEY] | {"bucket_name": "absent"}
    with pytest.raises(InputError, match=r"(?s)MQTT broker .* Not authorized.*NoSuchBucket"):
        run(tiny_config(**own.keys | wrong, run_dir="run"))
    closed = {MQTT_KEY: own.keys[MQTT_KEY] | {"BROKER_PORT": free_ports(1)[0]}}
    with pytest.raises(InputError, match="Connection refused"):
        run(tiny_config(**own.keys | closed, run_dir="run"))
    assert not Path("run").exists()


def test_a_message_reaches_no_other_object_of_the_bucket(own):
    with pytest.raises(RunFailed, match="not from this run"):
        _Mailbox(own.access, 1).read_model("thesis.pdf")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rank": 1}, "need a broker and a store"),
        ({MQTT_KEY: {"BROKER_HOST": "127.0.0.1"}}, f"{S3_KEY}: is missing"),
        ({MQTT_KEY: "secret", S3_KEY: {"CN_S3_SAK": ["secret"]}}, "(?s)a mapping.*BUCKET_NAME"),
    ],
)
def test_bad_settings_are_refused_without_repeating_a_password(values, message):
    with pytest.raises(InputError, match=message) as caught:
        tiny_config(**SILOS, **values)
    assert "secret" not in str(caught.value)


def test_a_dead_broker_ends_the_run(own, monkeypatch):
    """Last, as it takes the broker with it."""
    from fedml_filterfl.adapter.mqtt_silos import _Server

    monkeypatch.setattr(_Server, "handle_message_connection_ready", lambda *_: own.broker.kill())
    with pytest.raises(RunFailed, match=r"lost the MQTT broker at 127\.0\.0\.1"):
        run(tiny_config(**own.keys, rank=0))
