"""What the server and a worker send each other, as safetensors bytes."""

from collections.abc import Sequence

from fedml_filterfl.core.serialisation import pack, unpack
from fedml_filterfl.core.updates import State, Weights, nest, unnest
from fedml_filterfl.rounds.client import Assignment, Upload


def pack_orders(assignments: Sequence[Assignment], weights: Weights) -> bytes:
    """Serialise one worker's assignments."""
    tensors = nest("model", weights)
    for assignment in assignments:
        tensors |= nest(f"memory/{assignment.client}", assignment.memory)
        tensors |= nest("coalition", assignment.coalition or {})  # the same for all of a round
    facts = [[a.round, a.client, a.coalition is not None, a.dropped] for a in assignments]
    return pack(tensors, assignments=facts)


def unpack_orders(content: bytes) -> tuple[list[Assignment], Weights]:
    """Undo :func:`pack_orders`."""
    tensors, facts = unpack(content)
    coalition = unnest("coalition", tensors)
    assignments = [
        Assignment(
            round,
            client,
            unnest(f"memory/{client}", tensors),
            coalition if attack else None,
            dropped,
        )
        for round, client, attack, dropped in facts["assignments"]
    ]
    return assignments, unnest("model", tensors)


def pack_uploads(round: int, uploads: Sequence[Upload]) -> bytes:
    """Serialise one worker's answers, each on its own."""
    tensors: State = {}
    for upload in uploads:
        tensors |= nest(f"model/{upload.client}", upload.weights)
        tensors |= nest(f"memory/{upload.client}", upload.memory)
    return pack(tensors, round=round)
