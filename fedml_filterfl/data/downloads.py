"""Whether a data set that is missing may be downloaded just now."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_allowed = ContextVar("downloads", default=True)
may_download = _allowed.get


@contextmanager
def downloads(*, allowed: bool) -> Iterator[None]:
    """Allow or forbid it inside the block, as a dry run does."""
    with _allowed.set(allowed):
        yield
