"""CIFAR's batch files. They are pickles, so they are read without calling anything that they name.

The few names that a pickled NumPy array uses lead to inert records; any other name is refused.
"""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.data.base import Batch

MAX_BYTES = 512 << 20
ARRAY_NAMES = {"_reconstruct", "_frombuffer", "ndarray", "dtype"}


class _Record:
    """Stands in for an array, its type or its bytes, and only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, ()

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        numpy = module.partition(".")[0] == "numpy" and name in ARRAY_NAMES
        if not numpy and (module, name) not in {("_codecs", "encode"), ("__builtin__", "bytes")}:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return type("Record", (_Record,), {})  # a class of its own, as a pickle can change it


def read_batch(path: Path, label_key: str, classes: int) -> Batch:
    """Return a batch's images and the labels under ``label_key``."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        with path.open("rb") as file:
            content = _Reader(file, encoding="bytes").load()
        fields = {_bytes(key).decode(): value for key, value in content.items()}
        labels = fields[label_key]
        labels = (_array(labels) if isinstance(labels, _Record) else torch.tensor(labels)).long()
        images = _array(fields["data"])
        if images.dtype != torch.uint8 or images.shape != (len(labels), 3072):
            raise ValueError(f"its data is not {len(labels)} rows of 3072 bytes")
        if labels.min() < 0 or labels.max() >= classes:
            raise ValueError(f"its labels are not all from 0 to {classes - 1}")
    except Exception as error:  # a damaged pickle can raise anything
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged, or is not a CIFAR batch: {reason}") from error
    return images.view(-1, 3, 32, 32), labels


def _array(record: _Record) -> Tensor:
    if record.state:
        _, shape, kind, fortran, raw = record.state
    else:  # protocol 5
        raw, kind, shape, order = record.arguments
        fortran = order == "F"
    dtype = {b"u1": "u1", b"i4": "<i4", b"i8": "<i8"}[_bytes(kind.arguments[0])]
    values = np.frombuffer(_bytes(raw), dtype).reshape(shape, order="F" if fortran else "C")
    return torch.from_numpy(values.copy())


def _bytes(value: Any) -> bytes:
    """Return a string of Python 2, or what Python 3 writes in its place."""
    if isinstance(value, _Record):
        value = value.arguments[0]
    return value.encode("latin-1") if isinstance(value, str) else value
