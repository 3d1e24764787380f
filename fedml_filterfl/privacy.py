"""Client-side differential privacy, for Table 16 of the FilterFL paper.

The paper names no mechanism. Here a turn is one step of full-batch gradient descent with each
record's gradient clipped, plus Gaussian noise (Abadi et al., 2016). Replacing a record moves the
sum of the gradients by at most twice the clipping norm, so noise of ``z`` times that makes the turn
1/z-GDP. Turns compose exactly, by adding the squares (Dong, Roth and Su, 2019). No amplification
by sampling is claimed, as the server knows who took part.
"""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import grad, vmap
from torch.nn import functional as F

from fedml_filterfl.attacks.base import TrainingRule
from fedml_filterfl.defenses.base import Defense
from fedml_filterfl.errors import InputError
from fedml_filterfl.models.base import stateless
from fedml_filterfl.registry import ATTACKS, DEFENSES
from fedml_filterfl.settings import Settings
from fedml_filterfl.settings.config import Config
from fedml_filterfl.task import Task
from fedml_filterfl.training import Prepare, Turn
from fedml_filterfl.updates import State, trainable

# A client's ledger, in its memory: turns that used its data, their Σ 1/z², turns past the budget,
# and attacks.
TURNS, SPENT, IDLE, ATTACKED = "ldp/turns", "ldp/spent", "ldp/idle", "ldp/attacked"
OVERRUN_CHANCE = 0.01
GRADIENT_VALUES = 1 << 24
"""How many values of single records' gradients are held at once."""


def planned_turns(settings: Settings) -> int:
    """Return a number of turns that any client passes in at most 1 % of runs."""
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
    """The private step, with the noise that makes the budget last for the planned turns."""

    def __init__(self, settings: Settings) -> None:
        assert settings.ldp_epsilon is not None
        self._settings = settings
        self.turns = planned_turns(settings)
        self._budget = gdp_budget(settings.ldp_epsilon, settings.ldp_delta) ** 2
        self.noise_multiplier = math.sqrt(self.turns / self._budget)
        """The noise's deviation, as a multiple of the sensitivity."""

    def train(self, turn: Turn) -> None:
        """Play an honest turn. A client whose budget is used up leaves its data out."""
        cost = self.noise_multiplier**-2
        if float(turn.memory.get(SPENT, 0)) + cost <= self._budget * (1 + 1e-12):
            self.step(turn)
            _add(turn.memory, TURNS, 1)
            _add(turn.memory, SPENT, cost)
        else:
            self._move(turn, ClippedSum(turn.model, self._settings.ldp_clip))
            _add(turn.memory, IDLE, 1)

    def attack(self, turn: Turn, train: Callable[[Turn], None]) -> None:
        """Let ``train`` attack: freely, or with the private step in the place of its training."""
        _add(turn.memory, ATTACKED, 1)
        if self._settings.ldp_clients == "honest":
            train(turn)
            return
        steps = []

        def step(turn: Turn, prepare: Prepare | None) -> None:
            steps.append(turn.round)
            self.step(turn, prepare)

        train(replace(turn, private_step=step))
        if len(steps) != 1:
            raise InputError(
                f"ldp_clients is all, but the attack took {len(steps)} private steps in a turn, "
                "not one; use ldp_clients: honest"
            )

    def step(self, turn: Turn, prepare: Prepare | None = None) -> None:
        """Take one clipped and noised step on all of the client's data."""
        total = ClippedSum(turn.model.train(), self._settings.ldp_clip)
        for batch in turn.data.batches(turn.recipe.batch_size, turn.generator):
            total.add(*(prepare(*batch) if prepare else batch))
        self._move(turn, total)

    @torch.no_grad()
    def _move(self, turn: Turn, total: ClippedSum) -> None:
        settings = self._settings
        rate = settings.ldp_learning_rate * settings.lr_decay ** (turn.round - 1)
        deviation = self.noise_multiplier * 2 * settings.ldp_clip
        for name, summed in total.totals().items():
            noise = torch.randn(summed.shape, generator=turn.generator).to(summed.device)
            noised = summed.add(noise, alpha=deviation)
            turn.model.get_parameter(name).sub_(noised, alpha=rate / len(turn.data))


def _add(memory: State, key: str, amount: float) -> None:
    memory[key] = torch.tensor(float(memory.get(key, 0)) + amount, dtype=torch.float64)


def check_privacy(config: Config, task: Task) -> None:
    """Refuse, before training, whatever would void the guarantee or leave an attack undone."""
    settings = config.settings
    if settings.ldp_epsilon is None:
        return
    problems = [
        f"the defense '{name}' trains on clients' data in its own way, outside LDP's guarantee"
        for name in config.defenses
        if DEFENSES[name].train_client is not Defense.train_client
    ]
    if settings.ldp_clients == "all":
        problems += [
            f"the attack '{name}' has its own training rule, which the private step would "
            "replace; use ldp_clients: honest"
            for name in config.attacks
            if getattr(ATTACKS[name], "train", TrainingRule.train) is not TrainingRule.train
        ]
    if fault := _model_fault(task):
        problems.append(f"LDP cannot train the model '{settings.model}': {fault}")
    if problems:
        raise InputError(*problems)


def _model_fault(task: Task) -> str | None:
    model = copy.deepcopy(task.model).train()
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()):
        return "BatchNorm mixes records and uploads their statistics; set model_norm: group"
    images = torch.zeros(2, *task.shape, device=task.device)
    try:
        ClippedSum(model, 1).add(images, torch.zeros(2, dtype=torch.long, device=task.device))
    except (RuntimeError, ValueError) as error:
        return f"it gives no gradient for a single record ({error})"
    return None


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
