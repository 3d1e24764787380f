"""What needs no second process."""

import os
import pickle
import queue
import socket
import threading
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedml_filterfl import InputError
from fedml_filterfl.cluster import addresses, dispatch, placement
from fedml_filterfl.cluster.mpiexec import is_rank
from fedml_filterfl.cluster.services import Store
from fedml_filterfl.core.errors import RunFailed
from fedml_filterfl.core.serialisation import pack
from fedml_filterfl.settings.services import Bucket
from tests.support import tiny_config, tiny_experiment

HEADER = "eid,rank,grpc_server_ip,grpc_server_port\n"


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=30), st.data())
def test_every_turn_goes_to_one_worker_and_every_worker_gets_one(costs, data):
    workers = data.draw(st.integers(1, len(costs)))
    shares = dispatch.share_out(costs, workers)
    assert sorted(position for share in shares for position in share) == list(range(len(costs)))
    assert all(1 <= len(share) <= -(-len(costs) // workers) for share in shares)


def test_dear_turns_go_to_different_workers():
    assert dispatch.share_out([9, 1, 8, 2], 2) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"backend": "grpc"}, "simulation runs on backend sp or MPI, not GRPC"),
        ({"training_type": "cross_device"}, "runs on backend MQTT_S3_MNN, not sp"),
        ({"training_type": "cross_silo", "backend": "TRPC"}, "backend: Input should be"),
        ({"backend": "mpi", "rank": 1}, "rank is for GRPC"),
        ({"training_type": "cross_silo", "backend": "GRPC", "role": "client"}, "rank from 1"),
    ],
)
def test_impossible_combinations_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        tiny_config(**values)


@pytest.mark.parametrize(("workers", "message"), [(7, "more than client_num"), (1, "more workers")])
def test_too_many_workers_and_too_few_are_refused(workers, message):
    with pytest.raises(InputError, match=message):
        dispatch.check_capacity(tiny_experiment(), workers, limit=20_000)
    dispatch.check_capacity(tiny_experiment(), 3, limit=20_000)


@pytest.mark.parametrize(
    ("rank", "answer", "message"),
    [
        (1, b"noise", "cannot read the answer of silo 1"),
        (1, pack({}, round=7), "did not answer round 1"),
        (3, pack({}, round=1), "unexpected message came from silo 3"),
    ],
    ids=["noise", "another round", "a stranger"],
)
def test_a_stray_answer_is_never_aggregated(rank, answer, message):
    experiment, watch = tiny_experiment(), SimpleNamespace(expect=lambda *_: None)
    with pytest.raises(RunFailed, match=message), experiment.serve() as (server, _):
        rounds = dispatch.Dispatch(experiment, server, watch, 2, "silo")
        rounds.orders(1)
        rounds.receive(rank, answer)


def test_workers_spread_over_the_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    config = tiny_config(using_gpu="auto", gpu_id=1)
    assert placement.local_workers(config.settings) == 3
    assert [placement.place_worker(config, i, 4).settings.gpu_id for i in range(4)] == [1, 2, 0, 1]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"PMI_RANK": "0"}, True),
        ({"PMIX_RANK": "2"}, True),
        ({"SLURM_STEP_NUM_TASKS": "4"}, True),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, False),  # a batch script, before any srun
    ],
)
def test_a_launcher_is_recognised(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", environment)
    assert is_rank() == expected


def test_a_table_from_a_spreadsheet_is_read(tmp_path):
    text = "\ufeffEID, Rank ,GRPC_Server_IP,grpc_server_port,ingress_ip\r\n"
    text += "1,1, b ,2,\r\n0,0,0.0.0.0,1,a\r\n,,,,\r\n"
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert [row.public for row in addresses.read_table(tmp_path / "t.csv")] == [("a", 1), ("b", 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cannot read"),
        ("receiver_id,ip\n0,a\n", "no column"),
        (HEADER + "0,0,a,1\n2,2,a,2\n", "one row for each rank"),
        (HEADER + "0,0,a,1\n1,1,a,1\n", "same address"),
        (HEADER + "0,0,a,1\n1,1,a,99999\n", "grpc_server_port"),
        (HEADER + "0,0,,1\n1,1,a,2\n", "grpc_server_ip"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        addresses.read_table(tmp_path / "t.csv")


def test_a_port_in_use_is_refused():
    with socket.create_server((addresses.LOOPBACK, 0), reuse_port=True) as taken:
        [address] = addresses.on_loopback([taken.getsockname()[1]])
        with pytest.raises(InputError, match="cannot listen"):
            address.check_free()


def test_an_object_key_cannot_leave_the_folder(tmp_path):
    with pytest.raises(RunFailed, match="not from this run"):
        Store.download_model_file(Store.__new__(Store), "../key", tmp_path / "file")


def test_fedmls_store_cannot_upload_and_only_logs_it(tmp_path):
    from fedml.core.distributed.communication.s3.remote_storage import S3Storage

    stock, sent = S3Storage(dict.fromkeys(("BUCKET_NAME", "CN_S3_AKI", "CN_S3_SAK"))), []
    nowhere = f"http://127.0.0.1:{addresses.free_ports(1)[0]}"
    ours = Store(Bucket(bucket_name="b", cn_s3_aki="a", cn_s3_sak="s", cn_s3_endpoint=nowhere))
    stock.bucket_name, stock.aws_s3_client = "bucket", ours.client
    ours.client.meta.events.register("before-send", lambda **_: sent.append(True))
    (tmp_path / "file").write_text("model")
    assert stock.upload_file(tmp_path / "file", "key") is None
    assert not sent


def test_a_receive_loop_waits_for_its_message():
    from fedml_filterfl.adapter.transport_patches import wait_in_qsize

    def polls(inbox):
        threading.Timer(0.3, inbox.put, ["message"]).start()
        return sum(1 for _ in iter(inbox.qsize, 1))

    fixed = queue.Queue()
    wait_in_qsize(fixed)
    assert polls(fixed) < polls(queue.Queue())


def test_grpc_unpickles_nothing_but_messages(tmp_path):
    from fedml.core.distributed.communication.message import Message

    from fedml_filterfl.adapter.transport_patches import load_message

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert load_message(pickle.dumps(Message(3, 1, 0))).get_type() == 3
    with pytest.raises(RunFailed, match="not from this run"):
        load_message(pickle.dumps(Payload()))
    assert not (tmp_path / "ran").exists()
    pickle.loads(pickle.dumps(Payload()))  # as FedML does
    assert (tmp_path / "ran").exists()
