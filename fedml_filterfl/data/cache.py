"""Decoding a data set once. The tensors are kept in the user's cache folder, as safetensors."""

import hashlib
import os
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.notes import Note

VARIABLE = "FILTERFL_CACHE_DIR"
FORMAT = 2
"""Raise this whenever the same files would decode to other tensors."""
SETTLE_SECONDS = 2.0
"""File times can be this coarse, so a younger file could change again and look the same."""

Tensors = dict[str, Tensor]


def cache_folder() -> Path:
    """Return the folder of decoded data sets."""
    return Path(os.environ.get(VARIABLE) or user_cache_path("fedml-filterfl")).expanduser()


def cached(source: str, files: Iterable[str | Path], decode: Callable[[], Tensors]) -> Tensors:
    """Return ``decode()``, or its earlier result if none of ``files`` has changed since.

    Args:
        source: the data set, its folder and any setting that changes the result. A source has one
            entry, which is replaced when its files change.
        files: everything that ``decode`` reads.
        decode: does the work.
    """
    fingerprint = _fingerprint(files)
    if fingerprint is None:
        return decode()
    entry = cache_folder() / f"{hashlib.sha256(os.fsencode(source)).hexdigest()[:24]}.safetensors"
    if tensors := _read(entry, fingerprint):
        return tensors
    with ExitStack() as stack:
        try:
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(entry.with_suffix(".lock")))  # of many ranks, one decodes
            tensors = _read(entry, fingerprint)
            if not tensors:
                tensors = decode()
                _write(entry, fingerprint, tensors)
        except (OSError, SafetensorError) as error:
            tensors = tensors or decode()
            warnings.warn(f"decoded images are not kept ({error}); set {VARIABLE}", Note, 2)
    return tensors


def _fingerprint(files: Iterable[str | Path]) -> str | None:
    """Digest the files' names, sizes and times; None if one is too young for its times to tell."""
    digest, newest, now = hashlib.sha256(b"%d" % FORMAT), 0, time.time_ns()
    for file in files:
        try:
            status = os.stat(file)  # noqa: PTH116 (a Path for each of 100,000 files is slow)
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from error
        # The change time moves with every write, even if a copy restores the modification time.
        marks = (status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        digest.update(b"%b\0%d %d %d %d\0" % (os.fsencode(file), *marks))
        newest = max(newest, status.st_ctime_ns)
    return None if abs(now - newest) < SETTLE_SECONDS * 1e9 else digest.hexdigest()


def _read(entry: Path, fingerprint: str) -> Tensors | None:
    with suppress(OSError, SafetensorError), safe_open(entry, "pt") as file:
        if file.metadata() == {"fingerprint": fingerprint}:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    return None


def _write(entry: Path, fingerprint: str, tensors: Tensors) -> None:
    partial = entry.with_suffix(".partial")
    try:
        save_file(tensors, partial, {"fingerprint": fingerprint})
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(entry)
    finally:
        partial.unlink(missing_ok=True)
