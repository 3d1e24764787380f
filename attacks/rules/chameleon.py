"""Chameleon (Dai and Li, 2023): a backdoor that lasts, by contrastive learning.

Stage 1 moves the embeddings of poisoned images among those of the target class. Stage 2 freezes
the encoder and fits the output layer. The embedding is whatever the last linear layer receives.
"""

from dataclasses import replace
from typing import ClassVar

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from fedml_filterfl.attacks.base import AttackRound, TrainingRule, Trigger
from fedml_filterfl.attacks.common.layers import layer_inputs, trace
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_attack
from fedml_filterfl.core.updates import trainable
from fedml_filterfl.learning.training import LocalRound, fit


def contrastive_loss(
    embeddings: Tensor, labels: Tensor, weights: Tensor, temperature: float
) -> Tensor:
    """Return the supervised contrastive loss, weighted by anchor. One with no positive adds 0."""
    unit = F.normalize(embeddings.flatten(1))
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    odds = (unit @ unit.T / temperature).masked_fill(itself, -torch.inf).log_softmax(1)
    positives = (labels[:, None] == labels) & ~itself
    return -(weights * odds.where(positives, 0).sum(1) / positives.sum(1).clamp(min=1)).mean()


@register_attack("chameleon")
class Chameleon(TrainingRule):
    """Contrastive training of the encoder, and then the output layer alone."""

    class Settings(Options):
        temperature: PositiveFloat = 0.07
        """Of the contrastive loss."""
        target_weight: PositiveFloat = 2.0
        """The weight of anchors that are labelled as a target."""
        head_epochs: PositiveInt = 5
        """Epochs of stage 2. Stage 1 has `attack_epochs`."""
        head_rate: PositiveFloat = 1 / 3
        """Stage 2's learning rate, as a multiple of stage 1's `attack_learning_rate`."""

    settings: Settings
    defaults: ClassVar = {"attack_epochs": 10, "attack_learning_rate": 0.015}

    def check(self, model: nn.Module) -> None:
        """Refuse a network that is not an encoder and a linear layer."""
        if len(layers := self._layers(model)) < 2 or not isinstance(layers[-1], nn.Linear):
            raise InputError("chameleon needs a model with an encoder and a linear output layer")
        head = layers[-1]
        embeddings = trace(model, torch.zeros(2, *self.goal.shape, device=self.goal.device))[head]
        self._stages = {"encoder": embeddings.requires_grad, "output layer": bool(trainable(head))}
        if not any(self._stages.values()):
            raise InputError("chameleon trains the encoder and the output layer; both are frozen")

    def _layers(self, model: nn.Module) -> list[nn.Conv2d | nn.Linear]:
        with torch.no_grad():
            return list(trace(model, torch.zeros(2, *self.goal.shape, device=self.goal.device)))

    def train(self, local: AttackRound, trigger: Trigger) -> None:
        """Run each stage whose part is not frozen."""
        if self._stages["encoder"]:
            self.train_encoder(local, trigger)
        if self._stages["output layer"]:
            self.train_head(local, trigger)

    def train_encoder(self, local: LocalRound, trigger: Trigger) -> None:
        """Stage 1."""
        settings, head = self.settings, self._layers(local.model)[-1]
        weights = torch.ones(self.goal.classes, device=self.goal.device)
        weights[list(self.goal.targets)] = settings.target_weight
        with layer_inputs(local.model) as inputs:

            def loss(images: Tensor, labels: Tensor) -> Tensor:
                local.model(images)
                return contrastive_loss(inputs[head], labels, weights[labels], settings.temperature)

            fit(local, prepare=trigger.poisoner(local), loss=loss)

    def train_head(self, local: LocalRound, trigger: Trigger) -> None:
        """Stage 2. The encoder's BatchNorm statistics stay too."""
        head = self._layers(local.model)[-1]
        rate = local.recipe.learning_rate * self.settings.head_rate
        recipe = replace(local.recipe, epochs=self.settings.head_epochs, learning_rate=rate)

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            with torch.no_grad():
                embeddings = trace(local.model, images)[head]
            return F.cross_entropy(head(embeddings), labels)

        fit(replace(local, recipe=recipe), prepare=trigger.poisoner(local), loss=loss)

    def cautions(self) -> list[str]:
        """Record a budget under the authors', and a stage that could not run."""
        return self.reduced_budget("chameleon", head_epochs=5) + [
            f"The model's {part} is frozen, so 'chameleon' ran only its other stage."
            for part, trains in self._stages.items()
            if not trains
        ]
