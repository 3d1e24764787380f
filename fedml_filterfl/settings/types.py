"""Field types that accept values as people type them."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt


def _fold(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def listed(value: Any) -> Any:
    """Return one value, a list, or values separated by commas as a list."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value if isinstance(value, list | tuple) else [value]


AnyCase = BeforeValidator(_fold)
Several = BeforeValidator(listed)
"""One value, a list, or values separated by commas."""

Name = Annotated[str, AnyCase]
Fraction = Annotated[float, Field(ge=0, le=1)]
UserPath = Annotated[
    Path,
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
    AfterValidator(lambda path: path.expanduser().absolute()),
]
"""Relative to the working folder, as in FedML."""


def _count_or_range(value: Any) -> Any:
    items = listed(value)
    if any(isinstance(item, bool) for item in items):
        raise ValueError("must be a number")
    return items[0] if len(items) == 1 else items


def _ordered(value: int | tuple[int, int]) -> int | tuple[int, int]:
    if isinstance(value, tuple) and value[0] > value[1]:
        raise ValueError("a range is [least, most]")
    return value[0] if isinstance(value, tuple) and value[0] == value[1] else value


Epochs = Annotated[
    PositiveInt | tuple[PositiveInt, PositiveInt],
    BeforeValidator(_count_or_range),
    AfterValidator(_ordered),
]
