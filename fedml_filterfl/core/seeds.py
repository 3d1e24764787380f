"""All randomness derives from (seed, purpose, round, client), so no draw disturbs another."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(seed: int, purpose: str, round: int = 0, client: int = 0) -> int:
    """Return a 63-bit seed that depends on all four arguments."""
    digest = hashlib.blake2b(f"{seed}/{purpose}/{round}/{client}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def chance(seed: int, purpose: str, round: int = 0, client: int = 0) -> float:
    """Return one uniform draw from [0, 1)."""
    return (derive_seed(seed, purpose, round, client) >> 10) / 2**53


def generator(seed: int, purpose: str, round: int = 0, client: int = 0) -> torch.Generator:
    """Return a private CPU generator. Draw on the CPU, then move: every device sees the same."""
    return torch.Generator().manual_seed(derive_seed(seed, purpose, round, client))


def draw_seed(source: torch.Generator) -> int:
    """Return a seed that any library takes."""
    return int(torch.randint(2**32, (), generator=source))


def global_state() -> tuple[object, ...]:
    """Return a value that changes with any draw from the global generators of the CPU."""
    _, key, *position = np.random.get_state()
    return torch.get_rng_state().tolist(), random.getstate(), list(key), position


@contextmanager
def global_randomness(source: torch.Generator) -> Iterator[None]:
    """Seed the global generators from ``source``, and restore them afterwards.

    This serves code that takes no generator: weight initialisers, dropout and users' loaders.
    """
    seed = draw_seed(source)
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
