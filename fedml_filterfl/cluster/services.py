"""A run's MQTT broker and S3 store: the user's, or ours on loopback with a one-off password."""

import os
import secrets
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fedml_filterfl.cluster.addresses import LOOPBACK, free_ports
from fedml_filterfl.cluster.children import Children, find_program
from fedml_filterfl.cluster.watch import listening, wait_until
from fedml_filterfl.core.errors import InputError, RunFailed
from fedml_filterfl.settings.services import MQTT_KEY, S3_KEY, Access, Broker, Bucket

USER = BUCKET = "filterfl"
KEEPALIVE = 65535
"""MQTT's longest. A cross-device server cannot answer pings while it aggregates."""
GREETING_SECONDS = 15
PROGRAMS = {
    "mosquitto": "install Debian's or conda-forge's package mosquitto",
    "mosquitto_passwd": "it comes with the package mosquitto",
    "minio": "install conda-forge's package minio-server",
}


class Store:
    """A bucket. FedML's own store fails on every file, only logs that, and asks for public ones."""

    def __init__(self, bucket: Bucket) -> None:
        import boto3
        from botocore.config import Config

        self._name, endpoint = bucket.bucket_name, bucket.cn_s3_endpoint
        local = urlsplit(endpoint or "").hostname in (LOOPBACK, "localhost")
        region = bucket.cn_region_name or "us-east-1"
        session = boto3.session.Session(bucket.cn_s3_aki, bucket.cn_s3_sak, region_name=region)
        self.client = session.client(
            "s3",
            endpoint_url=endpoint,
            config=Config(
                proxies={} if local else None,
                defaults_mode="standard",
                retries={"max_attempts": 2},
                s3={"payload_signing_enabled": False},  # saves hashing each model at both ends
            ),
        )

    def write(self, key: str, content: bytes) -> str:
        """Store an object, and return its address."""
        with _talking_to_store():
            self.client.put_object(Bucket=self._name, Key=key, Body=content)
        return f"s3://{self._name}/{key}"

    def read(self, key: str) -> bytes:
        """Fetch an object."""
        with _talking_to_store():
            return self.client.get_object(Bucket=self._name, Key=key)["Body"].read()

    def upload_model_file(self, key: str, path: str | Path) -> str:
        """Store a file, for FedML's cross-device transport."""
        with _talking_to_store():
            return self.write(key, Path(path).read_bytes())

    def download_model_file(self, key: str, path: str | Path) -> None:
        """Fetch one. Its key comes from a message, and FedML makes a path of it."""
        if Path(key).name != key:
            raise RunFailed(f"a message names the model {key!r}, which is not from this run")
        with _talking_to_store():
            Path(path).write_bytes(self.read(key))

    def delete(self, key: str) -> None:
        """Remove an object that is no longer needed."""
        with _talking_to_store():
            self.client.delete_object(Bucket=self._name, Key=key)

    def create_bucket(self) -> bool:
        """Try to make the bucket. A store that is still starting refuses."""
        try:
            self.client.create_bucket(Bucket=self._name)
        except self.client.exceptions.ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] != 503:
                raise
            return False
        return True


def find_programs() -> dict[str, str]:
    """Return the services' programs by name, or refuse."""
    return {name: find_program(name, advice) for name, advice in PROGRAMS.items()}


def start_services(children: Children) -> Access:
    """Start Mosquitto and MinIO in the children's folder."""
    programs, folder = find_programs(), children.folder
    mqtt_port, s3_port = free_ports(2)
    password = secrets.token_hex(16)

    passwords = folder / "mosquitto.passwords"
    passwords.touch(0o600)
    passwords.write_text(f"{USER}:{password}\n")
    subprocess.run([programs["mosquitto_passwd"], "-U", passwords], check=True)
    (folder / "mosquitto.conf").write_text(
        f"listener {mqtt_port} {LOOPBACK}\nallow_anonymous false\npassword_file {passwords}\n"
        "set_tcp_nodelay true\nlog_type error\n"
        "user root\n"  # if started as root, stay so, or the folder is closed to it
    )
    children.start_quietly("Mosquitto", [programs["mosquitto"], "-c", folder / "mosquitto.conf"])

    environment: dict[str, Any] = {
        "HOME": folder,
        "PATH": os.defpath,
        "MINIO_ROOT_USER": USER,
        "MINIO_ROOT_PASSWORD": password,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",  # or it asks its makers for a newer version
    }
    address = f"{LOOPBACK}:{s3_port}"
    command = [programs["minio"], "server", "--quiet", "--address", address, folder / "store"]
    children.start_quietly("MinIO", command, env=environment)
    broker = Broker(
        broker_host=LOOPBACK,
        broker_port=mqtt_port,
        mqtt_user=USER,
        mqtt_pwd=password,
        mqtt_keepalive=KEEPALIVE,
    )
    bucket = Bucket(
        bucket_name=BUCKET, cn_s3_aki=USER, cn_s3_sak=password, cn_s3_endpoint=f"http://{address}"
    )
    return Access(broker=broker, bucket=bucket)


def open_store(access: Access) -> Store:
    """Wait for both services that we have started, and return the store with an empty bucket."""
    store = Store(access.bucket)
    ports = access.broker.broker_port, urlsplit(access.bucket.cn_s3_endpoint or "").port or 0
    wait_until(lambda: all(listening((LOOPBACK, port)) for port in ports))
    with _talking_to_store():
        wait_until(store.create_bucket)
    return store


def check_services(access: Access) -> None:
    """Refuse a user's broker that does not let us in, and a bucket that we cannot use."""
    problems = []
    if refusal := _refusal(access.broker):
        problems.append(f"{MQTT_KEY}: cannot use {access.broker}: {refusal}")
    try:
        store, key = Store(access.bucket), f"fedml_{access.run_id}_{secrets.token_hex(8)}"
        store.write(key, b"")
        store.read(key)
        store.delete(key)
    except (RunFailed, ValueError) as error:
        problems.append(f"{S3_KEY}: {error}")
    if problems:
        raise InputError(*problems)


def _refusal(broker: Broker) -> str | None:
    from paho.mqtt.client import Client
    from paho.mqtt.enums import CallbackAPIVersion

    answers: list[Any] = []
    client = Client(CallbackAPIVersion.VERSION2)
    client.username_pw_set(broker.mqtt_user, broker.mqtt_pwd)
    client.on_connect = lambda _, __, ___, reason, ____: answers.append(reason)
    try:
        client.connect(broker.broker_host, broker.broker_port)
    except (OSError, ValueError) as error:
        return str(error)
    deadline = time.monotonic() + GREETING_SECONDS
    while not (answers or client.loop(0.2) or time.monotonic() > deadline):
        pass
    client.disconnect()
    if not answers:
        return "it does not answer as a broker without TLS would"
    return str(answers[0]) if answers[0].is_failure else None


@contextmanager
def _talking_to_store() -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError, OSError) as error:
        raise RunFailed(f"the S3 store failed: {error}") from error
