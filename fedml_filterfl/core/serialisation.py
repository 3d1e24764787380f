"""Named tensors and a few plain facts as safetensors bytes, for checkpoints and messages."""

import json
from collections.abc import Mapping
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from xxhash import xxh3_64

from fedml_filterfl.core.updates import State

_BLANK = b"?" * 16
"""Stands in a checksum's place while that is computed."""


def pack(tensors: Mapping[str, Tensor], **facts: Any) -> bytes:
    """Serialise tensors from any device, and facts that JSON can hold.

    Order and memory layout are kept, as either can change how a later sum is rounded.
    """
    plain, axes, storages = {}, {}, set()
    for name, tensor in tensors.items():
        axes[name] = tensor.dim_order()
        stored = tensor.detach().permute(axes[name]).cpu().contiguous()
        storage = stored.untyped_storage().data_ptr()
        plain[name] = stored.clone() if storage in storages else stored  # safetensors shares none
        storages.add(storage)
    return save(plain, {key: json.dumps(value) for key, value in (facts | {"axes": axes}).items()})


def unpack(content: bytes) -> tuple[State, dict[str, Any]]:
    """Return new CPU tensors and the facts.

    Raises:
        ValueError: if :func:`pack` did not make ``content``.
    """
    try:
        stored = load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        facts = {key: json.loads(value) for key, value in header["__metadata__"].items()}
        tensors = {
            name: stored.pop(name).clone().permute([axes.index(i) for i in range(len(axes))])
            for name, axes in facts.pop("axes").items()
        }
    except (SafetensorError, AttributeError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error
    return tensors, facts


def seal(tensors: Mapping[str, Tensor], **facts: Any) -> bytes:
    """Do as :func:`pack`, with a checksum of the whole result among the facts."""
    content = pack(tensors, **facts, checksum=_BLANK.decode())
    return content.replace(_BLANK, xxh3_64(content).hexdigest().encode(), 1)


def unseal(content: bytes) -> tuple[State, dict[str, Any]]:
    """Do as :func:`unpack`, and raise ``ValueError`` for any damage."""
    tensors, facts = unpack(content)
    checksum = str(facts.get("checksum"))
    if xxh3_64(content.replace(checksum.encode(), _BLANK, 1)).hexdigest() != checksum:
        raise ValueError("its checksum is wrong")
    return tensors, facts
