"""IBA (Nguyen et al., 2023): a trigger of its own for each image, x' = clip(x + ε·U(x)).

The attackers share the generator U and refit it to the global model before each attack, while ε
shrinks. The authors' options are this package's ``attack_training: pgd`` and ``neurotoxin``.
Departures: U is a small U-Net; the authors' first phase, rounds in which only U is trained, is a
longer first search; and ASR is measured with the current ε, not the final one.
"""

from typing import ClassVar

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from fedml_filterfl.attacks.base import Goal, Trigger
from fedml_filterfl.core import seeds
from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_attack
from fedml_filterfl.core.updates import State, nest, snapshot, unnest
from fedml_filterfl.learning.training import LocalRound
from fedml_filterfl.models.base import first_order


class UNet(nn.Module):
    """Maps images of any size to perturbations in [−1, 1]."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            [nn.Conv2d(channels, width, 3, 2, 1), nn.Conv2d(width, 2 * width, 3, 2, 1)]
        )
        self.middle = nn.Conv2d(2 * width, 2 * width, 3, padding=1)
        self.up = nn.ModuleList(
            [
                nn.Conv2d(3 * width, width, 3, padding=1),
                nn.Conv2d(width, 4 * channels, 3, padding=1),
            ]
        )

    def forward(self, images: Tensor) -> Tensor:
        """Return a perturbation for each image."""
        half = _activate(self.down[0](2 * images - 1))
        quarter = _activate(self.middle(_activate(self.down[1](half))))
        joined = torch.cat([half, F.interpolate(quarter, half.shape[2:])], 1)
        full = F.pixel_shuffle(self.up[1](_activate(self.up[0](joined))), 2)
        # Standardised first: otherwise tanh saturates in a few steps and the search stops.
        return (2 * F.group_norm(full, 1)[:, :, : images.shape[2], : images.shape[3]]).tanh()


def _activate(values: Tensor) -> Tensor:
    return F.leaky_relu(F.group_norm(values, 1))


@register_attack("iba")
class IBA(Trigger):
    """A faint perturbation that a learned generator makes for each image."""

    class Settings(Options):
        start_epsilon: float = Field(0.3, gt=0, le=1)
        """The most that a pixel in [0, 1] changes in the first attack."""
        epsilon: float = Field(0.05, gt=0, le=1)
        """What that bound shrinks to."""
        decay: float = Field(0.999, gt=0, le=1)
        """Multiplies the bound after each attacked round."""
        width: int = Field(16, ge=1, le=1024)
        """Channels of the generator's first layer."""
        first_passes: PositiveInt = 6
        """Passes over one attacker's data that fit the generator before the first attack."""
        passes: PositiveInt = 2
        """The same in each later attacked round."""
        learning_rate: PositiveFloat = 0.003
        """Adam's rate for the generator."""

        @model_validator(mode="after")
        def _shrinks(self) -> IBA.Settings:
            if self.epsilon > self.start_epsilon:
                raise ValueError("iba_epsilon must not be more than iba_start_epsilon")
            return self

    settings: Settings
    defaults: ClassVar = {"attack_poison_rate": 0.5, "attack_learning_rate": 0.02}

    def __init__(self, settings: Settings, goal: Goal) -> None:
        super().__init__(settings, goal)
        with seeds.global_randomness(goal.generator):
            self._network = UNet(goal.shape[0], settings.width)
        self._network.to(goal.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._searches = 0

    @property
    def epsilon(self) -> float:
        """The current bound."""
        settings, shrinks = self.settings, max(0, self._searches - 1)
        return max(settings.epsilon, settings.start_epsilon * settings.decay**shrinks)

    def _perturb(self, images: Tensor) -> Tensor:
        return (images + self.epsilon * self._network(images)).clamp(0, 1)

    @torch.no_grad()
    def stamp(self, images: Tensor) -> Tensor:
        """Add the current generator's perturbation."""
        return self._perturb(images)

    def search(self, local: LocalRound, first: bool) -> None:
        """Fit the generator to send the round's first attacker's images to the target."""
        if not first:
            return
        settings, model, parameters = (
            self.settings,
            local.model.eval(),
            list(self._network.parameters()),
        )
        passes = settings.passes if self._searches else settings.first_passes
        self._searches += 1
        optimizer = torch.optim.Adam(parameters, settings.learning_rate)
        for _ in range(passes):
            for images, labels in local.data.batches(local.recipe.batch_size, local.generator):
                target = torch.full_like(labels, self.goal.target)
                F.cross_entropy(first_order(model)(self._perturb(images)), target).backward(
                    inputs=parameters
                )
                optimizer.step()
                optimizer.zero_grad()

    def cautions(self) -> list[str]:
        """Record the generator's budget, and a bound that has not finished shrinking."""
        settings = self.settings
        cautions = [
            f"Reduced budget: IBA's generator is a small U-Net (iba_width {settings.width}), "
            f"fitted for {settings.first_passes} passes and then {settings.passes} each attack."
        ]
        if self.epsilon > settings.epsilon:
            cautions.append(
                f"IBA's bound had only shrunk to {self.epsilon:.3f}, not to iba_epsilon "
                f"({settings.epsilon}), and ASR was measured with that."
            )
        return cautions

    def state_dict(self) -> State:
        """Return the generator and the number of attacked rounds."""
        return nest("network", snapshot(self._network)) | {"searches": torch.tensor(self._searches)}

    def load_state_dict(self, state: State) -> None:
        """Restore the generator and the bound."""
        self._network.load_state_dict(unnest("network", state))
        self._searches = int(state["searches"])
