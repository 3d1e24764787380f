"""The MQTT broker and the S3 store of a cross-device run: on loopback, with one-off passwords."""

import os
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedml_filterfl.cluster.addresses import LOOPBACK, free_ports
from fedml_filterfl.cluster.children import Children, find_program
from fedml_filterfl.cluster.watch import listening, wait_until
from fedml_filterfl.core.errors import RunFailed

USER = BUCKET = "filterfl"
KEEPALIVE = 65535
"""MQTT's longest. The server cannot answer pings while it aggregates."""
PROGRAMS = {
    "mosquitto": "install Debian's or conda-forge's package mosquitto",
    "mosquitto_passwd": "it comes with the package mosquitto",
    "minio": "install conda-forge's package minio-server",
}


@dataclass(frozen=True)
class Access:
    """How to reach both services."""

    mqtt_port: int
    s3_port: int
    password: str


class Store:
    """The bucket, with the two methods that FedML's transport calls.

    FedML's own store fails on every upload, only logs that, and asks for public objects.
    """

    def __init__(self, access: Access) -> None:
        import boto3
        from botocore.config import Config

        self.client = boto3.session.Session(USER, access.password, region_name="us-east-1").client(
            "s3",
            endpoint_url=f"http://{LOOPBACK}:{access.s3_port}",
            config=Config(
                proxies={},
                defaults_mode="standard",
                retries={"max_attempts": 2},
                s3={"payload_signing_enabled": False},  # saves hashing each model at both ends
            ),
        )

    def upload_model_file(self, key: str, path: str | Path) -> str:
        """Store a file, and return its address."""
        with _talking_to_store():
            self.client.put_object(Bucket=BUCKET, Key=key, Body=Path(path).read_bytes())
        return f"s3://{BUCKET}/{key}"

    def download_model_file(self, key: str, path: str | Path) -> None:
        """Fetch an object. Its key comes from a message, and FedML makes a path of it."""
        if Path(key).name != key:
            raise RunFailed(f"a message names the model {key!r}, which is not from this run")
        with _talking_to_store():
            Path(path).write_bytes(self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read())

    def delete(self, key: str) -> None:
        """Remove an object that is no longer needed."""
        with _talking_to_store():
            self.client.delete_object(Bucket=BUCKET, Key=key)

    def create_bucket(self) -> bool:
        """Try to make the bucket. A store that is still starting refuses."""
        try:
            self.client.create_bucket(Bucket=BUCKET)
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
    access = Access(mqtt_port, s3_port, secrets.token_hex(16))

    passwords = folder / "mosquitto.passwords"
    passwords.touch(0o600)
    passwords.write_text(f"{USER}:{access.password}\n")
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
        "MINIO_ROOT_PASSWORD": access.password,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",  # or it asks its makers for a newer version
    }
    address = f"{LOOPBACK}:{s3_port}"
    command = [programs["minio"], "server", "--quiet", "--address", address, folder / "store"]
    children.start_quietly("MinIO", command, env=environment)
    return access


def open_store(access: Access) -> Store:
    """Wait for both services, and return the store with an empty bucket."""
    store = Store(access)
    wait_until(lambda: all(listening((LOOPBACK, p)) for p in (access.mqtt_port, access.s3_port)))
    with _talking_to_store():
        wait_until(store.create_bucket)
    return store


@contextmanager
def _talking_to_store() -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError, OSError) as error:
        raise RunFailed(f"the S3 store failed: {error}") from error
