"""Measuring how a model answers additive triggers, beyond how the previous global model does.

With z(m, x) the logits of model m minus their mean, samples S and a trigger d:

- response: R(m, d)[s] = z(m, clip(s + d)) − z(m, s)
- new response: E(m, d) = mean over s of R(m, d)[s] − R(G, d)[s], a vector over classes

The first difference removes a model's bias towards its own classes, the second what G already
knew. What is left is what the upload has newly learned about the trigger.
"""

import torch
from torch import Tensor

from fedml_filterfl.defenses.base import Network
from fedml_filterfl.defenses.cgan import gradient


class Probe:
    """One model's response R to triggers added to fixed samples."""

    def __init__(self, network: Network, samples: Tensor, chunk: int) -> None:
        self._network, self._samples, self._chunk = network, samples, chunk
        with torch.no_grad():
            self._at_rest = network(samples)

    def __call__(self, triggers: Tensor) -> Tensor:
        """Return R, shaped (triggers, samples, classes)."""
        return torch.cat([self._respond(part) for part in triggers.split(self._chunk)])

    def _respond(self, triggers: Tensor) -> Tensor:
        images = self._samples + triggers[:, None]
        images = images + (images.clamp(0, 1) - images).detach()  # the gradient ignores the clip
        change = self._network(images.flatten(0, 1)).unflatten(0, images.shape[:2]) - self._at_rest
        return change - change.mean(2, keepdim=True)


def objective(
    response: Tensor, old_response: Tensor, classes: Tensor, penalty: float, gain: float = 1
) -> Tensor:
    """Return J = gain · E[c] − penalty · sqrt(mean over s of ‖R(G)[s]‖² + 0.01) for each trigger.

    It is high for a change that the model answers with class c and that leaves G's logits alone.
    """
    new = (response - old_response).mean(1).gather(1, classes[:, None])[:, 0]
    return gain * new - penalty * (old_response.square().sum(2).mean(1) + 0.01).sqrt()


def project(triggers: Tensor, radius: float) -> Tensor:
    """Shrink each trigger to an L2 norm of at most ``radius``."""
    return triggers * (radius / _norms(triggers).clamp(min=radius))


def sharpen(
    upload: Probe,
    previous: Probe,
    triggers: Tensor,
    classes: Tensor,
    *,
    steps: int,
    radius: float,
    penalty: float,
) -> tuple[Tensor, Tensor]:
    """Climb J against one upload in pixel space; return the triggers and their J."""

    def value(candidates: Tensor) -> Tensor:
        return objective(upload(candidates), previous(candidates), classes, penalty)

    velocity = torch.zeros_like(triggers)
    for length in torch.linspace(0.3 * radius, 0.06 * radius, steps).tolist():
        velocity = 0.6 * velocity + _unit(gradient(value, triggers))
        triggers = project(triggers + length * _unit(velocity), radius)
    with torch.no_grad():
        return triggers, value(triggers)


def picture(triggers: Tensor) -> Tensor:
    """Return triggers as images: grey is no change, and each is stretched to full contrast."""
    return 0.5 + triggers / (2 * triggers.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-12))


def _norms(images: Tensor) -> Tensor:
    return torch.linalg.vector_norm(images, dim=(1, 2, 3), keepdim=True)


def _unit(images: Tensor) -> Tensor:
    return images / _norms(images).clamp(min=1e-12)
