"""Field types that accept values as people type them."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field


def _fold(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value if isinstance(value, list | tuple) else [value]


AnyCase = BeforeValidator(_fold)
Several = BeforeValidator(_listed)
"""One value, a list, or values separated by commas."""

Name = Annotated[str, AnyCase]
Fraction = Annotated[float, Field(ge=0, le=1)]
UserPath = Annotated[
    Path,
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
    AfterValidator(lambda path: path.expanduser().absolute()),
]
"""Relative to the working folder, as in FedML."""
