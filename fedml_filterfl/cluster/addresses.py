"""Where the processes of a gRPC run listen."""

import csv
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, StringConstraints, ValidationError

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.settings.files import MAX_BYTES

LOOPBACK = "127.0.0.1"


class Address(BaseModel):
    """A row of FedML's ``grpc_ipconfig`` table."""

    rank: int = Field(ge=0)
    grpc_server_ip: Annotated[str, StringConstraints(pattern=r"^[\w.-]+$")] = LOOPBACK
    grpc_server_port: int = Field(gt=0, lt=2**16)
    ingress_ip: Annotated[str, StringConstraints(pattern=r"^[\w.-]*$")] = ""
    """The address that the others use, if it is not the one listened on."""

    @property
    def public(self) -> tuple[str, int]:
        """The host and port that the others connect to."""
        return self.ingress_ip or self.grpc_server_ip, self.grpc_server_port

    def check_free(self) -> None:
        """Refuse an address that is taken. gRPC would share it, and get some of the messages."""
        try:
            socket.create_server((self.grpc_server_ip, self.grpc_server_port)).close()
        except OSError as error:
            raise InputError(f"rank {self.rank} cannot listen: {error.strerror}") from error


def free_ports(count: int) -> list[int]:
    """Return different loopback ports that nothing uses just now."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def on_loopback(ports: Sequence[int]) -> list[Address]:
    """Return a table for one machine."""
    if max(ports) >= 2**16:
        raise InputError(f"grpc_base_port leaves no room for {len(ports)} ports")
    return [Address(rank=rank, grpc_server_port=port) for rank, port in enumerate(ports)]


def read_table(path: Path) -> list[Address]:
    """Read and check a table, and return it in the order of ranks."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the {MAX_BYTES >> 20} MiB that a table may have")
        header, *rows = filter(any, csv.reader(path.read_text(encoding="utf-8-sig").splitlines()))
        names = [name.strip().lower() for name in header]
        if missing := {"rank", "grpc_server_ip", "grpc_server_port"} - set(names):
            raise InputError(f"{path} has no column {', '.join(sorted(missing))}")
        cells = (dict(zip(names, map(str.strip, row), strict=False)) for row in rows)
        table = sorted(map(Address.model_validate, cells), key=lambda address: address.rank)
    except ValidationError as error:
        problems = (f"{path}: {item['loc'][0]}: {item['msg']}" for item in error.errors())
        raise InputError(*problems) from error
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(f"cannot read {path} as a table of addresses: {error}") from error
    if len(table) < 2 or [address.rank for address in table] != list(range(len(table))):
        raise InputError(f"{path} needs one row for each rank: 0 for the server, then 1, 2, ...")
    if len({address.public for address in table}) < len(table):
        raise InputError(f"{path} gives two ranks the same address")
    return table


def write_table(table: Sequence[Address], path: Path) -> None:
    """Write a table in the one form that FedML reads."""
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["eid", *Address.model_fields])
        writer.writeheader()
        writer.writerows({"eid": address.rank} | address.model_dump() for address in table)
