"""Checks on an upload that come before any defense.

A model that outputs NaN passes every test of the form ``score > threshold``, and one NaN in the
average ends the run.
"""

import reprlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

SCREENED = "screened: "
"""How the reason for such an exclusion starts."""


def find_fault(upload: Any, reference: Mapping[str, Tensor]) -> str | None:
    """Say why ``upload`` cannot be a model like ``reference``, or return None."""
    if not isinstance(upload, Mapping):
        return "not a mapping of tensors"
    if missing := reference.keys() - upload.keys():
        return f"missing key {min(missing)}"
    if extra := upload.keys() - reference.keys():
        return f"unexpected key {reprlib.repr(min(map(str, extra)))}"
    for name, expected in reference.items():
        tensor = upload[name]
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            return f"{name} is not a dense tensor"
        if tensor.shape != expected.shape:
            return f"{name} has shape {tuple(tensor.shape)}, not {tuple(expected.shape)}"
        if tensor.dtype != expected.dtype:
            return f"{name} has type {tensor.dtype}, not {expected.dtype}"
    # The smallest and largest value of each tensor, fetched from the device in one go.
    names = [name for name, t in reference.items() if t.is_floating_point() and t.numel()]
    bounds = torch.stack([torch.stack(upload[name].aminmax()).float() for name in names]).cpu()
    for name, finite, negative in zip(
        names, bounds.isfinite().all(1).tolist(), (bounds[:, 0] < 0).tolist(), strict=True
    ):
        if not finite and not _as_before(upload[name], reference[name]):
            return f"NaN or inf in {name}"
        if negative and name.endswith("running_var"):
            return f"negative variance in {name}"
    return None


def _as_before(tensor: Tensor, reference: Tensor) -> bool:
    """Tell whether all that is not finite was so in the model itself, as in an attention mask."""
    return bool((tensor.isfinite() | (tensor == reference.to(tensor.device))).all())
