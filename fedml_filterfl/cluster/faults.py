"""Ways in which a run stops early through no fault in its code or config."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from fedml_filterfl.core.errors import RunFailed


def interrupt_on_sigterm() -> None:
    """Make SIGTERM unwind the main thread as Ctrl-C does, so that everything is cleaned up."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@contextmanager
def reporting_lack_of_memory() -> Iterator[None]:
    """Put a failed allocation into one line. On a CPU, PyTorch has no class for it."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        signs = ("can't allocate memory", "out of memory", "bad_alloc")
        if isinstance(error, RuntimeError) and not any(sign in str(error) for sign in signs):
            raise
        raise RunFailed(
            f"out of memory; lower model_width, batch_size or image_size ({error})"
        ) from error
