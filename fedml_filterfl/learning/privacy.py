"""Client-side differential privacy, for Table 16 of the FilterFL paper.

The paper names no mechanism. Here a local round is one step of full-batch gradient descent with
each record's gradient clipped, plus Gaussian noise (Abadi et al., 2016). Replacing a record moves
the sum of the gradients by at most twice the clipping norm, so noise of ``z`` times that makes the
local round 1/z-GDP. Local rounds compose exactly, by adding the squares (Dong, Roth and Su, 2019).
No amplification by sampling is claimed, as the server knows who took part.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import grad, vmap
from torch.nn import functional as F

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.updates import State, trainable
from fedml_filterfl.learning.training import LocalRound, Prepare
from fedml_filterfl.models.base import stateless
from fedml_filterfl.settings import Settings

# A client's ledger, in its memory: local rounds that used its data, their Σ 1/z², those past the
# budget, and attacks.
TURNS, SPENT, IDLE, ATTACKED = "ldp/turns", "ldp/spent", "ldp/idle", "ldp/attacked"
OVERRUN_CHANCE = 0.01
GRADIENT_VALUES = 1 << 24
"""How many values of single records' gradients are held at once."""


def planned_turns(settings: Settings) -> int:
    """Return a number of local rounds that any client passes in at most 1 % of runs."""
    from scipy.stats import binom

    clients = settings.client_num_in_total
    chance = settings.client_num_per_round / clients
    bound = binom.ppf(1 - OVERRUN_CHANCE / clients, settings.comm_round, chance)
    return settings.ldp_turns or max(1, int(bound))


def gdp_budget(epsilon: float, delta: float) -> float:
    """Return the μ at which μ-GDP is exactly (``epsilon``, ``delta``)-DP."""
    from opacus.accountants.analysis.gdp import delta_eps_mu
    from scipy.optimize import brentq

    return float(brentq(lambda mu: delta_eps_mu(eps=epsilon, mu=mu) - delta, 1e-6, 100))


def gdp_epsilon(mu: float, delta: float) -> float:
    """Return the smallest ε for which μ-GDP is (ε, ``delta``)-DP."""
    from opacus.accountants.analysis.gdp import delta_eps_mu, eps_from_mu

    if not mu or delta_eps_mu(eps=0, mu=mu) <= delta:
        return 0.0
    return float(eps_from_mu(mu=mu, delta=delta))


class ClippedSum:
    """Adds up records' gradients, each clipped over all the parameters that train."""

    def __init__(self, model: nn.Module, clip: float) -> None:
        from opacus.optimizers import DPOptimizer

        self._network = stateless(model)
        self._weights = {name: p.detach() for name, p in trainable(model).items()}
        # Opacus keeps its sums as attributes of the parameters, so it gets stand-ins.
        self._holders: list[Any] = [nn.Parameter(weight) for weight in self._weights.values()]
        self._clipper = DPOptimizer(
            torch.optim.SGD(self._holders),
            noise_multiplier=0,
            max_grad_norm=clip,
            expected_batch_size=None,
            loss_reduction="sum",
        )
        for holder in self._holders:
            holder.summed_grad = torch.zeros_like(holder)
        self._at_once = max(1, GRADIENT_VALUES // sum(w.numel() for w in self._weights.values()))

    def add(self, images: Tensor, labels: Tensor) -> None:
        """Add a batch. The model sees each record alone, so none can sway another's gradient."""
        each = vmap(grad(self._loss), in_dims=(None, 0, 0), randomness="different")
        for chunk in zip(images.split(self._at_once), labels.split(self._at_once), strict=True):
            gradients = each(self._weights, *chunk).values()
            for holder, gradient in zip(self._holders, gradients, strict=True):
                holder.grad_sample = gradient
            self._clipper.clip_and_accumulate()

    def totals(self) -> dict[str, Tensor]:
        """Return the sum, by parameter name."""
        return {n: h.summed_grad for n, h in zip(self._weights, self._holders, strict=True)}

    def _loss(self, weights: dict[str, Tensor], image: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(self._network(weights, image[None]), label[None])


class Mechanism:
    """The private step, with the noise that makes the budget last for the planned local rounds."""

    def __init__(self, settings: Settings) -> None:
        assert settings.ldp_epsilon is not None
        self._settings = settings
        self.turns = planned_turns(settings)
        self._budget = gdp_budget(settings.ldp_epsilon, settings.ldp_delta) ** 2
        self.noise_multiplier = math.sqrt(self.turns / self._budget)
        """The noise's deviation, as a multiple of the sensitivity."""

    def train(self, local: LocalRound) -> None:
        """Play an honest local round. A client whose budget is used up leaves its data out."""
        cost = self.noise_multiplier**-2
        if float(local.memory.get(SPENT, 0)) + cost <= self._budget * (1 + 1e-12):
            self.step(local)
            _add(local.memory, TURNS, 1)
            _add(local.memory, SPENT, cost)
        else:
            self._move(local, ClippedSum(local.model, self._settings.ldp_clip))
            _add(local.memory, IDLE, 1)

    def attack(self, local: LocalRound, train: Callable[[LocalRound], None]) -> None:
        """Let ``train`` attack: freely, or with the private step in the place of its training."""
        _add(local.memory, ATTACKED, 1)
        if self._settings.ldp_clients == "honest":
            train(local)
            return
        steps = []

        def step(local: LocalRound, prepare: Prepare | None) -> None:
            steps.append(local.round)
            self.step(local, prepare)

        train(replace(local, private_step=step))
        if len(steps) != 1:
            raise InputError(
                f"ldp_clients is all, but the attack took {len(steps)} private steps in a round, "
                "not one; use ldp_clients: honest"
            )

    def step(self, local: LocalRound, prepare: Prepare | None = None) -> None:
        """Take one clipped and noised step on all of the client's data."""
        total = ClippedSum(local.model.train(), self._settings.ldp_clip)
        for batch in local.data.batches(local.recipe.batch_size, local.generator):
            total.add(*(prepare(*batch) if prepare else batch))
        self._move(local, total)

    @torch.no_grad()
    def _move(self, local: LocalRound, total: ClippedSum) -> None:
        settings = self._settings
        rate = settings.ldp_learning_rate * settings.lr_decay ** (local.round - 1)
        deviation = self.noise_multiplier * 2 * settings.ldp_clip
        for name, summed in total.totals().items():
            noise = torch.randn(summed.shape, generator=local.generator).to(summed.device)
            noised = summed.add(noise, alpha=deviation)
            local.model.get_parameter(name).sub_(noised, alpha=rate / len(local.data))


def _add(memory: State, key: str, amount: float) -> None:
    memory[key] = torch.tensor(float(memory.get(key, 0)) + amount, dtype=torch.float64)


def privacy_facts(settings: Settings, memories: Mapping[int, State]) -> dict[str, object]:
    """Return what ``summary.json`` says about LDP, from the clients' ledgers."""
    if settings.ldp_epsilon is None:
        return {}
    honest = [memory for memory in memories.values() if ATTACKED not in memory]

    def column(key: str) -> list[float]:
        return [0.0, *(float(memory.get(key, 0)) for memory in honest)]

    mechanism = Mechanism(settings)
    spent = gdp_epsilon(math.sqrt(max(column(SPENT))), settings.ldp_delta)
    facts = {
        "clients": settings.ldp_clients,
        "epsilon": settings.ldp_epsilon,
        "epsilon_spent": round(spent, 6),
        "delta": settings.ldp_delta,
        "noise_multiplier": round(mechanism.noise_multiplier, 6),
        "planned_turns": mechanism.turns,
        "most_turns": int(max(column(TURNS))),
        "turns_past_budget": int(sum(column(IDLE))),
    }
    return {"ldp": facts}
