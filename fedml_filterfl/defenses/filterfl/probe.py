"""Measuring how a model answers additive triggers, beyond how the previous global model does.

With z(m, x) the logits of model m minus their mean, samples S and a trigger d:

- response: R(m, d)[s] = z(m, clip(s + d)) − z(m, s)
- new response: E(m, d) = mean over s of R(m, d)[s] − R(G, d)[s], a vector over classes

The first difference removes a model's bias towards its own classes, the second what G already
knew. What is left is what the upload has newly learned about the trigger.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedml_filterfl.core.devices import images_per_pass
from fedml_filterfl.core.threads import side_by_side
from fedml_filterfl.models.base import Network


def centred(logits: Tensor) -> Tensor:
    """Subtract the mean over the classes."""
    return logits - logits.mean(-1, keepdim=True)


class Probe:
    """One model's response R to triggers added to fixed samples."""

    def __init__(self, network: Network, samples: Tensor) -> None:
        self._network, self.samples = network, samples
        with torch.no_grad():
            self.at_rest = centred(network(samples))

    def __call__(self, triggers: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Return R on some ``rows`` of the samples, shaped (triggers, samples, classes)."""
        samples = self.samples[rows]
        chunk = max(1, images_per_pass(samples.device) // len(samples))
        logits = [self._answer(samples + part[:, None]) for part in triggers.split(chunk)]
        return centred(torch.cat(logits)) - self.at_rest[rows]

    def bias(self, old: Probe) -> Tensor:
        """Return how much more than ``old`` it favours each class, on the plain samples."""
        return (self.at_rest - old.at_rest).mean(0)

    def distance(self, old: Probe) -> Tensor:
        """Return how far it has moved from ``old`` on the plain samples, beyond that bias."""
        return (self.at_rest - old.at_rest - self.bias(old)).norm(dim=1).mean()

    def _answer(self, images: Tensor) -> Tensor:
        images.detach().clamp_(0, 1)  # the gradient ignores the clip
        return self._network(images.flatten(0, 1)).unflatten(0, images.shape[:2])


def mean_responses(
    probes: Sequence[Probe], triggers: Tensor, rows: Tensor | slice = slice(None)
) -> Tensor:
    """Return R's mean over the samples, shaped (probes, triggers, classes)."""
    respond = torch.no_grad()(lambda probe: probe(triggers, rows).mean(1))
    return torch.stack(side_by_side(respond, probes, triggers.device))


def objective(
    response: Tensor, old_response: Tensor, classes: Tensor, penalty: float, gain: float = 1
) -> Tensor:
    """Return J = gain · E[c] − penalty · sqrt(mean over s of ‖R(G)[s]‖² + 0.01) for each trigger.

    It is high for a change that the model answers with class c and that leaves G's logits alone.
    """
    new = (response - old_response).mean(1).gather(1, classes[:, None])[:, 0]
    return gain * new - penalty * (old_response.square().sum(2).mean(1) + 0.01).sqrt()


def picture(triggers: Tensor) -> Tensor:
    """Return triggers as images: grey is no change, and each is stretched to full contrast."""
    return 0.5 + triggers / (2 * triggers.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-12))
