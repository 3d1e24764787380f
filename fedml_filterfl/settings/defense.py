"""Settings that choose the defense."""

from typing import Annotated

from pydantic import Field

from fedml_filterfl.component import Options
from fedml_filterfl.settings.types import Name, Several


class DefenseArgs(Options):
    """The defense. Its own keys carry its name, as in `filterfl_threshold`."""

    enable_defense: bool = False
    """On by default when `defense_type` is given."""
    defense_type: Annotated[tuple[Name, ...], Several, Field(min_length=1, max_length=1)] = (
        "filterfl",
    )
    """A name from `filterfl list`, or `none`."""
