"""DeepSight (Rieger, Nguyen, Miettinen and Sadeghi, 2022).

There is no official code. Clusters may be as small as 2, as the library's 5 would be half of a
round. A model with no output bias is compared by its output weights. The paper's last round, which
gives each cluster a model of its own, is left out. Sample counts are ignored.
"""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.devices import images_per_pass
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.defenses.base import Defense, Round, Setup, Verdict, decide
from fedml_filterfl.defenses.common.clustering import cluster
from fedml_filterfl.defenses.common.geometry import clipping, cosine_distances, median, ratio

NOISE_SETS = 3


def normalised_energies(changes: Tensor) -> Tensor:
    """Return the NEUPs, from output-layer updates shaped (uploads, classes, inputs and bias)."""
    energies = changes.abs().sum(2).square()
    return ratio(energies, energies.sum(1, keepdim=True))


def threshold_exceedings(energies: Tensor) -> Tensor:
    """Count each upload's classes with a fair part of the energy. Poisoned data moves few."""
    factor = max(0.01, 1 / energies.shape[1])
    return (energies >= factor * energies.amax(1, keepdim=True)).sum(1).double()


def apart(distances: Tensor) -> Tensor:
    """Cluster, and return 0 for pairs in one cluster and 1 for others. Noise is no cluster."""
    labels = cluster(distances, 2)
    return ((labels[:, None] != labels) | (labels < 0)).double().fill_diagonal_(0)


def suspicious_shares(views: Sequence[Sequence[Tensor]], suspicious: Tensor) -> Tensor:
    """Return the suspicious share of each upload's cluster, from groups of distance matrices."""
    merged = torch.stack([torch.stack([apart(d) for d in group]).mean(0) for group in views])
    together = 1 - apart(merged.mean(0))
    return together @ suspicious.double() / together.sum(1)


def _euclidean(rows: Tensor) -> Tensor:
    return torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist")


@register_defense("deepsight")
class DeepSight(Defense):
    """Clusters uploads by their output layers and outputs; drops clusters with narrow updates."""

    class Settings(Options):
        samples: PositiveInt = 20000
        """Noise images in each of the three sets on which the uploads' outputs are compared."""

    settings: Settings

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self._layer = [name for name in setup.output_layer() if name]

    def cautions(self) -> list[str]:
        """Report a reduced budget."""
        return self.reduced_budget("deepsight", "samples")

    def aggregate(self, round: Round) -> Verdict:
        """Filter and clip. The score is the suspicious share of the upload's cluster."""
        changes = [self._changes(round, name) for name in self._layer]
        energies, biases = normalised_energies(torch.cat(changes, 2)), changes[-1].flatten(1)
        exceedings = threshold_exceedings(energies)
        views = [
            [_euclidean(energies)],
            [_euclidean(self._division_differences(round)) for _ in range(NOISE_SETS)],
            [cosine_distances(biases @ biases.T)],
        ]
        shares = suspicious_shares(views, exceedings <= median(exceedings) / 2)
        accepted = shares < 1 / 3
        decisions = decide(shares, accepted, "its cluster's updates move few classes")
        portions, norms = ratio(accepted.double(), accepted.sum()), round.geometry.norms
        return Verdict(
            round.combine(portions * clipping(norms, median(norms)), portions), decisions
        )

    def _changes(self, round: Round, name: str) -> Tensor:
        start = round.previous[name]
        updates = torch.stack([upload[name] for upload in round.uploads]).double() - start
        return updates.reshape(len(updates), len(start), -1).cpu()

    @torch.no_grad()
    def _division_differences(self, round: Round) -> Tensor:
        """Return the DDifs: each upload's mean probabilities relative to the previous model's."""
        setup, count = self.setup, self.settings.samples
        networks = [setup.network(weights) for weights in (round.previous, *round.uploads)]
        total, size = torch.zeros(()), images_per_pass(setup.device)
        for start in range(0, count, size):
            noise = torch.rand(min(size, count - start), *setup.shape, generator=round.generator)
            noise = noise.to(setup.device)
            logs = torch.stack([network(noise) for network in networks]).double().log_softmax(2)
            # The cap keeps distances finite, also for a model whose outputs overflow.
            total = total + (logs[1:] - logs[0]).nan_to_num(50).clamp(max=50).exp().sum(1)
        return total.cpu() / count
