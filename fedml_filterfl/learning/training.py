"""Local training: the one loop that honest clients, attackers and defenses all use."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedml_filterfl.core import seeds
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.updates import State, Weights, trainable
from fedml_filterfl.data.base import Batch, ClientData, Share
from fedml_filterfl.models.base import first_order
from fedml_filterfl.settings import Settings

Prepare = Callable[[Tensor, Tensor], Batch]


def epochs_of(client: int | None, epochs: int | tuple[int, int], seed: int) -> int:
    """Return a client's epochs. Its place in a range is the same in every round."""
    if isinstance(epochs, int):
        return epochs
    place = 0.5 if client is None else seeds.chance(seed, "epochs", client=client)
    return epochs[0] + int(place * (epochs[1] - epochs[0] + 1))


@dataclass(frozen=True)
class Recipe:
    """How to train in one round."""

    epochs: int
    batch_size: int
    learning_rate: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    optimizer: str = "sgd"
    anneal: bool = False
    """Lower the rate along half a cosine, epoch by epoch."""
    bfloat16: bool = False
    """Run the forward pass in mixed precision."""
    proximal: float = 0.0
    """FedProx's μ."""
    drop_last: bool = False
    fixed_batches: bool = False

    @classmethod
    def honest(cls, settings: Settings, round: int, client: int | None = None) -> Recipe:
        """Return what an honest client does in ``round``; with no ``client``, a middling one."""
        return cls(
            epochs_of(client, settings.epochs, settings.random_seed),
            settings.batch_size,
            settings.learning_rate * settings.lr_decay ** (round - 1),
            settings.momentum,
            settings.weight_decay,
            settings.client_optimizer,
            bfloat16=settings.mixed_precision == "bfloat16",
            proximal=settings.fedprox_mu if settings.federated_optimizer == "FedProx" else 0.0,
            drop_last=settings.drop_last,
            fixed_batches=settings.batch_order == "fixed",
        )

    def steps(self, images: int) -> int:
        """Return how many batches an epoch over so many images has."""
        whole = images // self.batch_size
        return whole if self.drop_last and whole else math.ceil(images / self.batch_size)

    def batches(self, data: ClientData, generator: torch.Generator) -> Iterator[Batch]:
        """Return one epoch's batches. Only a client's own share has a fixed order."""
        epoch = (
            data.fixed_batches if self.fixed_batches and isinstance(data, Share) else data.batches
        )
        batches = epoch(self.batch_size, generator)
        return islice(batches, self.steps(len(data))) if self.drop_last else batches

    def build_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        """Return a new optimiser."""
        rate, decay = self.learning_rate, self.weight_decay
        if (amsgrad := self.optimizer == "amsgrad") or self.optimizer == "adam":
            return torch.optim.Adam(
                parameters, rate, weight_decay=decay, amsgrad=amsgrad, fused=True
            )
        return torch.optim.SGD(parameters, rate, self.momentum, weight_decay=decay, fused=True)


@dataclass(frozen=True)
class LocalRound:
    """One client's work in one round. Training changes ``model`` in place."""

    round: int
    client: int
    model: nn.Module
    """Starts with the weights ``received``."""
    received: Weights
    """The global model. Never change it."""
    data: ClientData
    recipe: Recipe
    generator: torch.Generator
    memory: State = field(default_factory=dict)
    """What this client keeps between its local rounds, wherever they run. Change it in place."""
    private_step: Callable[[LocalRound, Prepare | None], None] | None = None
    """Set for an attacker under LDP. :func:`fit` then takes this step in place of training."""


def fit(
    local: LocalRound,
    *,
    prepare: Prepare | None = None,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    after_step: Callable[[], None] | None = None,
) -> None:
    """Train the parameters of ``local.model`` that require gradients.

    Args:
        local: the model, data and recipe.
        prepare: changes each augmented batch of images and labels, as poisoning does.
        loss: replaces cross-entropy; it gets the images and labels and calls the model itself.
        after_step: runs, without gradients, after each step, as a projection does.
    """
    if local.private_step:
        if loss or after_step:
            raise InputError(
                "LDP's step takes no other loss or projection; use ldp_clients: honest"
            )
        local.private_step(local, prepare)
        return
    model, recipe = local.model.train(), local.recipe
    optimizer = recipe.build_optimizer(trainable(model).values())
    network = first_order(model)
    for epoch in range(recipe.epochs):
        if recipe.anneal:
            share = (1 + math.cos(math.pi * epoch / recipe.epochs)) / 2
            optimizer.param_groups[0]["lr"] = share * recipe.learning_rate
        for images, labels in recipe.batches(local.data, local.generator):
            if prepare:
                images, labels = prepare(images, labels)
            if len(labels) == 1:  # BatchNorm can refuse one sample; twice the same has its loss
                images, labels = torch.cat([images, images]), labels.repeat(2)
            with torch.autocast(images.device.type, torch.bfloat16, enabled=recipe.bfloat16):
                value = loss(images, labels) if loss else F.cross_entropy(network(images), labels)
            value.backward()
            if recipe.proximal:
                _add_proximal_gradient(local)
            optimizer.step()
            optimizer.zero_grad()
            if after_step:
                with torch.no_grad():
                    after_step()


@torch.no_grad()
def _add_proximal_gradient(local: LocalRound) -> None:
    """Add μ(w − G), the gradient of FedProx's term (Li et al., 2020)."""
    for name, parameter in local.model.named_parameters():
        if parameter.grad is not None:
            drift = parameter - local.received[name].to(parameter.device)
            parameter.grad.add_(drift, alpha=local.recipe.proximal)
