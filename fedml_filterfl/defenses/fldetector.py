"""FLDetector (Zhang, Cao, Jia and Gong, 2022), after the official code in zaixizhang/FLDetector.

The official code needs every client in every round. For sampled clients:

- A client's update is predicted from its own last one, however old, and the last round's move.
  The whole move since that update predicts worse, as sampling makes the Hessian's estimate noisy.
- Its suspicion is the mean of its own last ``window`` scores. Scores are gathered in the cold start
  too: ten rounds alone would miss a third of the clients.
- Detection goes on after the first alarm, as it can only find clients that it has seen twice.
  Training restarts once, at the first alarm, and within the run's ``comm_round``.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.core.updates import State, nest_all, to_device, unnest
from fedml_filterfl.defenses.base import Decision, Defense, Round, Setup, Verdict
from fedml_filterfl.defenses.common.geometry import ratio

REFERENCE_SAMPLES, BLOCK = 10, 1 << 14


class Hessian:
    """The compact L-BFGS approximation, from models and their mean gradients, oldest first."""

    def __init__(self, models: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        self._history, count = [*models, *gradients], len(models) - 1
        gram = reduce(Tensor.add_, (block @ block.T for block in self._blocks()))
        squares, mixed = gram[:count, :count], gram[:count, count:]
        self._scale = float(ratio(mixed[-1, -1], squares[-1, -1]))
        lower = mixed.tril(-1)
        top = torch.cat([self._scale * squares, lower], 1)
        middle = torch.cat([top, torch.cat([lower.T, -mixed.diagonal().diag()], 1)])
        factors = torch.tensor([self._scale] * count + [1] * count, dtype=torch.float64)
        self._core = factors[:, None] * torch.linalg.pinv(middle, hermitian=True) * factors

    def times(self, vector: Tensor) -> Tensor:
        """Return the product with ``vector``."""
        product = self._scale * vector
        pairs = zip(self._blocks(), vector.split(BLOCK), strict=True)
        mixture = self._core @ reduce(Tensor.add_, (rows @ piece.double() for rows, piece in pairs))
        for rows, piece in zip(self._blocks(), product.split(BLOCK), strict=True):
            piece -= mixture @ rows
        return product

    def _blocks(self) -> Iterator[Tensor]:
        """Yield the rows of S, then of Y, in float64 and a few columns at a time."""
        for pieces in zip(*(vector.split(BLOCK) for vector in self._history), strict=True):
            yield torch.stack(pieces).unflatten(0, (2, -1)).diff(dim=1).flatten(0, 1).double()


def two_means(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the squared errors of 1 and 2 clusters, and the higher cluster's lowest value.

    In one dimension the clusters are runs of the sorted values, so trying each cut is exact.
    """
    ordered = values.sort().values
    centred, sizes = ordered - ordered.mean(), torch.arange(1, len(values))
    gain, cut = (centred.cumsum(0)[:-1].square() * len(values) / (sizes * sizes.flip(0))).max(0)
    error = centred.square().sum()
    return torch.stack([error, error - gain]).clamp(min=1e-12), ordered[cut + 1]


def find_outliers(scores: Tensor, generator: torch.Generator) -> Tensor:
    """Return a mask of the higher of two clusters, if the gap statistic finds more than one.

    The statistic picks the smallest k with Gap(k) ≥ Gap(k + 1) − e(k + 1). Whether that k is 1
    depends on the first two gaps alone.
    """
    spread = scores.max() - scores.min()
    if len(scores) < 3 or spread < 1e-9:
        return torch.zeros(len(scores), dtype=torch.bool)
    scaled = (scores - scores.min()) / spread
    errors, cut = two_means(scaled)
    uniform = torch.rand(REFERENCE_SAMPLES, len(scores), generator=generator, dtype=torch.float64)
    references = torch.stack([two_means(row)[0] for row in uniform])
    gaps = (references.mean(0) / errors).log()
    margin = math.sqrt(1 + 1 / REFERENCE_SAMPLES) * references[:, 1].log().std(correction=0)
    return (scaled >= cut) & (gaps[0] < gaps[1] - margin)


@register_defense("fldetector")
class FLDetector(Defense):
    """Bans clients whose updates do not follow from their earlier ones, and restarts training."""

    class Settings(Options):
        cold_start: NonNegativeInt = 50
        """Rounds before the window begins. Nobody is banned before both have passed."""
        window: PositiveInt = 10
        """Rounds behind the Hessian's estimate, and scores behind a client's suspicion."""
        restart: bool = True
        """Go back to the first model at the first alarm. Otherwise an early backdoor stays."""

    settings: Settings

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.load_state_dict({})

    def state_dict(self) -> State:
        """Return the history. It holds a vector for each client, and two for each recent round."""
        return nest_all(self._parts)

    def load_state_dict(self, state: State) -> None:
        """Restore the history, which stays on the CPU."""
        state = to_device(state, torch.device("cpu"))
        names = ("gradient", "scores", "banned", "model", "mean", "first", "restart")
        self._parts = {name: unnest(name, state) for name in names}

    def cautions(self) -> list[str]:
        """Say whether detection began, and when training restarted."""
        if "round" in self._parts["restart"]:
            when = int(self._parts["restart"]["round"])
            return [f"'fldetector' restarted training in round {when}, with no rounds added."]
        first = self.settings.cold_start + self.settings.window
        if max(map(int, self._parts["model"]), default=0) < first:
            return [f"'fldetector' was plain averaging: it starts to detect in round {first}."]
        return []

    def aggregate(self, round: Round) -> Verdict:
        """Score, ban and average. The score is the client's suspicion; 1 is average."""
        settings, parts = self.settings, self._parts
        if settings.restart and not parts["first"]:
            parts["first"] = {name: tensor.cpu().clone() for name, tensor in round.previous.items()}
        start = round.layout.flatten(round.previous).cpu()
        self._score(round, start)

        suspicion = {client: scores.mean() for client, scores in sorted(parts["scores"].items())}
        if suspicion and round.number >= settings.cold_start + settings.window:
            flagged = find_outliers(torch.stack(list(suspicion.values())), round.generator)
            for client in itertools.compress(suspicion, flagged.tolist()):
                parts["banned"].setdefault(client, torch.tensor(round.number))
        decisions = [self._decide(str(client), suspicion) for client in round.clients]
        weights = round.average(decisions)

        if parts["banned"] and settings.restart and not parts["restart"]:
            parts["restart"]["round"] = torch.tensor(round.number)
            for name in ("gradient", "model", "mean"):
                parts[name].clear()
            undone = [replace(decision, weight=0.0) for decision in decisions]
            return Verdict(to_device(parts["first"], round.device), undone)
        mean = start - round.layout.flatten(weights).cpu()
        for name, vector in (("model", start), ("mean", mean)):
            recent = sorted(parts[name], key=int)[-settings.window :]
            parts[name] = {n: parts[name][n] for n in recent} | {str(round.number): vector}
        return Verdict(weights, decisions)

    def _score(self, round: Round, start: Tensor) -> None:
        """Score the clients seen before, and store everyone's gradient: minus its update."""
        parts, errors, drift = self._parts, {}, None
        if len(recent := sorted(parts["model"], key=int)) > self.settings.window:
            models, means = ([parts[name][n] for n in recent] for name in ("model", "mean"))
            drift = Hessian(models, means).times(start - models[-1])
        for client, upload in zip(map(str, round.clients), round.uploads, strict=True):
            gradient = start - round.layout.flatten(upload).cpu()
            if drift is not None and client in parts["gradient"]:
                errors[client] = (parts["gradient"][client] + drift).sub_(gradient).double().norm()
            parts["gradient"][client] = gradient
        if len(errors) > 1 and (mean := torch.stack(list(errors.values())).mean()) > 0:
            for client, error in errors.items():
                earlier = parts["scores"].get(client, error.new_empty(0))
                scores = torch.cat([earlier, (error / mean)[None]])
                parts["scores"][client] = scores[-self.settings.window :]

    def _decide(self, client: str, suspicion: State) -> Decision:
        score = float(suspicion[client]) if client in suspicion else None
        if client in self._parts["banned"]:
            return Decision(score, True, reason=f"banned in round {self._parts['banned'][client]}")
        return Decision(score)
