"""What a defense is given, and what it returns.

Nothing here holds the trigger, the list of attackers or test data. Only a defense that declares
``needs_target`` is given the target class.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from fedml_filterfl.core.component import Component
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import is_ours
from fedml_filterfl.core.screening import SCREENED
from fedml_filterfl.core.updates import Layout, Weights, to_device, weighted_mean
from fedml_filterfl.data.base import ClientData, Shape
from fedml_filterfl.defenses.common.geometry import Geometry
from fedml_filterfl.learning.training import LocalRound, Recipe, fit
from fedml_filterfl.models.base import Network, stateless


@dataclass(frozen=True)
class Setup:
    """What the server knows before round 1."""

    model: nn.Module
    """The defense's own copy of the architecture, on ``device``. It takes pixels in [0, 1]."""
    shape: Shape
    classes: int
    device: torch.device
    clients_per_round: int
    recipe: Callable[[int], Recipe]
    """How honest clients train in a given round."""
    clean_data: ClientData | None = None
    """Training images, only for a defense that asks through ``clean_samples``."""
    samples_per_client: int = 1
    """The mean size of a client's data, which clients report with their uploads."""
    targets: tuple[int, ...] = ()
    """The run's ``attack_target``, only for a defense that declares ``needs_target``."""

    def network(self, weights: Weights) -> Network:
        """Return the model with these weights, in eval mode, as a function of pixels."""
        return partial(stateless(self.model.eval()), to_device(weights, self.device))

    def output_layer(self) -> tuple[str, str | None]:
        """Return the names of the weight and any bias of the last layer that an image passes."""
        layers: list[tuple[str, nn.Module]] = []
        hooks = [
            layer.register_forward_hook(lambda layer, *_, name=name: layers.append((name, layer)))
            for name, layer in self.model.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d)
        ]
        with torch.no_grad():
            logits = self.model.eval()(torch.zeros(2, *self.shape, device=self.device))
        for hook in hooks:
            hook.remove()
        own = dict(layers[-1][1].named_parameters()) if layers else {}
        if "weight" not in own or len(own["weight"]) != logits.shape[1]:
            raise InputError("this defense needs a model that ends in a linear or Conv2d layer")
        if not own["weight"].requires_grad:
            raise InputError("this defense reads the updates of the output layer, which is frozen")
        prefix = layers[-1][0] and f"{layers[-1][0]}."
        return f"{prefix}weight", f"{prefix}bias" if "bias" in own else None


@dataclass(frozen=True)
class Decision:
    """What a defense made of one upload. A higher score is more suspect."""

    score: float | None = None
    excluded: bool = False
    suspect: int | None = None
    """The class that the upload seems to be backdoored towards."""
    reason: str = ""
    weight: float | None = None
    """What its update is multiplied by in the new model. None where no one number says that."""

    @classmethod
    def screened(cls, fault: str) -> Decision:
        """Return the exclusion of a malformed upload, which no defense gets to see."""
        return cls(None, True, None, f"{SCREENED}{fault}", 0.0)


class Mixture(dict[str, Tensor]):
    """A model that remembers the factor that each upload's update has in it."""

    def __init__(self, weights: Weights, factors: Sequence[float]) -> None:
        super().__init__(weights)
        self.factors = factors


@dataclass(frozen=True)
class Verdict:
    """The new global model, and one decision for each upload, in the uploads' order."""

    weights: Weights
    decisions: Sequence[Decision]
    pictures: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """For the report, by title: images in [0, 1], and the class that each stands for."""

    def __post_init__(self) -> None:
        """Give the decisions the weights that :class:`Round`'s methods have used."""
        if isinstance(self.weights, Mixture) and len(self.weights.factors) == len(self.decisions):
            pairs = zip(self.decisions, self.weights.factors, strict=True)
            object.__setattr__(self, "decisions", [replace(d, weight=w) for d, w in pairs])


@dataclass(frozen=True)
class Round:
    """One round's screened uploads; there is at least one. Never change its tensors."""

    number: int
    previous: Weights
    uploads: Sequence[Weights]
    clients: Sequence[int]
    shares: Sequence[float]
    """Each upload's weight in a plain average: 1, or its sample count (``client_weighting``)."""
    layout: Layout
    generator: torch.Generator
    discounts: Sequence[float] | None = None
    """In a chain, each upload's weight from the link before, relative to a plain average's.

    :meth:`average`, :meth:`combine` and :meth:`discounted` apply them.
    """

    @property
    def device(self) -> torch.device:
        """Where the round's tensors lie: the training device."""
        return self.previous[self.layout.parameters[0]].device

    @cached_property
    def updates(self) -> Tensor:
        """Each upload's parameters minus the previous model's: (uploads, parameters)."""
        previous = self.layout.flatten(self.previous)
        matrix = previous.new_empty(len(self.uploads), len(previous))
        for row, upload in zip(matrix, self.uploads, strict=True):
            self.layout.flatten(upload, out=row)
        return matrix.sub_(previous)

    @cached_property
    def geometry(self) -> Geometry:
        """Norms, distances and cosines of the updates, found without copying the uploads."""
        return Geometry.of(self.uploads, self.previous, self.layout.parameters)

    def combine(self, factors: Tensor, shares: Tensor | None = None) -> Weights:
        """Return the previous model plus Σ factorᵢ · updateᵢ.

        Float buffers are not rescaled: they become the uploads' mean, weighted by ``shares`` or
        else by ``factors``. Where those are all 0, the previous model stays.
        """
        mix = factors if shares is None else shares
        if not mix.any():
            return self.blend([0.0] * len(self.uploads))
        rest = 0.0
        if self.discounts is not None:
            whole, factors, mix = mix.sum(), self._discount(factors), self._discount(mix)
            rest = max(0.0, float(whole - mix.sum()))
        models = (self.previous, *self.uploads)
        buffers = [{name: model[name] for name in self.layout.buffers} for model in models]
        weights = self.previous | weighted_mean(buffers, [rest, *mix.tolist()])
        for name in self.layout.parameters:
            start = self.previous[name]
            step, update = torch.zeros_like(start), torch.empty_like(start)
            for upload, factor in zip(self.uploads, factors.tolist(), strict=True):
                if factor:
                    step.add_(torch.sub(upload[name], start, out=update), alpha=factor)
            weights[name] = step.add_(start)
        return Mixture(weights, factors.tolist())

    def blend(self, factors: Sequence[float]) -> Weights:
        """Return the uploads' mean by ``factors``. The previous model fills their sum up to 1."""
        if not any(factors):
            return Mixture(self.previous, factors)
        if self.discounts is not None:
            factors = self._discount(torch.tensor(factors, dtype=torch.float64)).tolist()
        shares = [max(0, 1 - sum(factors)), *factors]
        return Mixture(weighted_mean([self.previous, *self.uploads], shares), factors)

    def discounted(self) -> Sequence[Weights]:
        """Return the uploads with ``discounts`` in them, for a rule that has no weights."""
        if self.discounts is None:
            return self.uploads
        longest = float(torch.tensor(self.discounts, dtype=torch.float64) @ self.portions())
        factors = [longest * discount / max(self.discounts) for discount in self.discounts]
        pairs = zip(self.uploads, factors, strict=True)
        return [weighted_mean([self.previous, u], [max(0, 1 - f), f]) for u, f in pairs]

    def _discount(self, factors: Tensor) -> Tensor:
        """Weigh ``factors`` down. The step stays as short as the link before has made it."""
        discounts = torch.tensor(self.discounts, dtype=torch.float64)
        damped, longest = factors * discounts, factors.sum() * (discounts @ self.portions())
        return damped * (longest / damped.sum()).nan_to_num(1).clamp(max=1)

    def portions(self, accepted: Tensor | None = None) -> Tensor:
        """Return the shares of the ``accepted`` uploads (a mask), scaled to sum to 1."""
        shares = torch.tensor(self.shares, dtype=torch.float64)
        shares = shares if accepted is None else shares * accepted
        return shares / shares.sum() if shares.any() else shares

    def average(self, decisions: Sequence[Decision]) -> Weights:
        """Average the uploads that are not excluded. With none, keep the previous model."""
        shares = [0 if d.excluded else s for d, s in zip(decisions, self.shares, strict=True)]
        factors = [share and share / sum(shares) for share in shares]
        if self.discounts is not None or not any(shares):
            return self.blend(factors)
        return Mixture(weighted_mean([self.previous, *self.uploads], [0, *shares]), factors)


def decide(scores: Tensor, accepted: Tensor, reason: str) -> list[Decision]:
    """Return a decision for each upload, with ``reason`` for those not ``accepted`` (a mask)."""
    return [
        Decision(score, not kept, reason="" if kept else reason)
        for score, kept in zip(scores.tolist(), accepted.tolist(), strict=True)
    ]


def rescaled(decisions: Sequence[Decision], factors: Iterable[float]) -> list[Decision]:
    """Multiply each decision's weight, where it has one."""
    return [
        decision if decision.weight is None else replace(decision, weight=decision.weight * factor)
        for decision, factor in zip(decisions, factors, strict=False)
    ]


class Defense(Component):
    """Turns a round's uploads into the next global model."""

    role: ClassVar[Literal["aggregates", "filters", "transforms", "trains"]] = "aggregates"
    """What it can be in a chain of defenses.

    One that ``aggregates`` in its own way can only come last. The others end in an average,
    which a later defense can replace: one ``filters`` by its decisions, one ``transforms`` the
    uploads in :meth:`transform`, and one ``trains`` clients in :meth:`train_client`.
    """
    needs_target: ClassVar[bool] = False
    """Whether it is told ``attack_target``, even where nobody attacks. Reports state it."""

    def __init__(self, settings: Any, setup: Setup) -> None:
        """Raise :class:`InputError` here for settings that cannot work with ``setup``."""
        self.settings = settings
        self.setup = setup

    @classmethod
    def clean_samples(cls, settings: Any) -> int:
        """Return how many clean training images the server must hold. Reports state it."""
        return 0

    @classmethod
    def server_rates(cls, settings: Any) -> tuple[float, float]:
        """Return what it multiplies every step by: of the parameters, and of float buffers.

        An attacker with ``attack_scale: auto`` cancels them, as a step size is no defense.
        """
        return 1.0, 1.0

    def cautions(self) -> list[str]:
        """State any use of clean data or of the target. A subclass adds to this list."""
        count = self.clean_samples(self.settings)
        name = type(self).__name__
        data = f"{name} is not data-free: it holds {count} clean training images."
        target = f"{name} is told the attacker's target (attack_target), unlike a real server."
        return [data] * bool(count) + [target] * self.needs_target

    def transform(self, round: Round) -> Sequence[Weights]:
        """Return the uploads as the next defense of a chain should see them."""
        return round.uploads

    def aggregate(self, round: Round) -> Verdict:
        """Judge the uploads and combine them. Keep any state by client id, not by position."""
        raise NotImplementedError

    def before_broadcast(self, weights: Weights, round: int, generator: torch.Generator) -> Weights:
        """Return the model to send out in ``round``. Updates are measured from it."""
        return weights

    def train_client(self, local: LocalRound, train: Callable[[LocalRound], None] = fit) -> None:
        """Train an honest client. This runs on the client: keep state in ``local.memory`` only."""
        train(local)

    def deployed(self, model: nn.Module) -> nn.Module:
        """Return the global model as it is tested. NaN logits refuse an image: a miss."""
        return model


def verdict_of(defense: Defense, round: Round) -> Verdict:
    """Let ``defense`` aggregate. Keep no weight that a user's code has since made untrue."""
    verdict = defense.aggregate(round)
    model, flatten = verdict.weights, round.layout.flatten
    if (
        isinstance(model, Mixture)
        and not is_ours(defense)
        and len(model.factors) == len(round.uploads)
    ):
        step = flatten(model) - flatten(round.previous)
        claimed = torch.tensor(model.factors).to(step) @ round.updates
        if (step - claimed).norm() > 1e-3 * step.norm() + 1e-6 * flatten(model).norm():
            unknown = [replace(decision, weight=None) for decision in verdict.decisions]
            return Verdict(dict(model), unknown, verdict.pictures)
    return verdict


class FedAvg(Defense):
    """No defense: the average of all uploads."""

    def aggregate(self, round: Round) -> Verdict:
        """Accept everyone."""
        decisions = [Decision()] * len(round.uploads)
        return Verdict(round.average(decisions), decisions)
