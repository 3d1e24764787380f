"""Short, fast digests of files and tensors. They tell versions apart; they keep no secrets."""

import hashlib
import json
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

UNREADABLE = "unreadable"
"""Stands for the digest of an input that cannot be read. The run itself says why."""


def digest(*parts: Any) -> str:
    """Digest values that JSON can hold, with tensors, arrays and bytes among them."""
    return xxh3_64(json.dumps(parts, default=_describe).encode()).hexdigest()


def _describe(value: Any) -> list[object]:
    if isinstance(value, bytes):
        return [xxh3_64(value).hexdigest()]
    if not hasattr(value, "detach"):  # NumPy's
        return [str(value.dtype), value.shape, value.tobytes()]
    plain = value.detach().cpu().contiguous()
    raw = (plain.float() if "bfloat" in str(plain.dtype) else plain).view(-1).numpy()
    return [str(value.dtype), value.shape, xxh3_64(raw).hexdigest()]


def file_digest(path: Path) -> str:
    """Digest a file's content."""
    if not path.is_file():  # a pipe would never end
        return UNREADABLE
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxh3_64).hexdigest()
    except OSError:
        return UNREADABLE
