"""The training phase of CRFL (Xie et al., 2021, "Certifiably Robust Federated Learning").

The defaults are FedML's for MNIST. BatchNorm statistics get neither clipping nor noise. The paper's
certificate also needs a vote among noisy models at test time, which FedML leaves out, as we do.
"""

from itertools import repeat

import torch
from pydantic import NonNegativeFloat, PositiveFloat

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.core.updates import Layout, Weights
from fedml_filterfl.defenses.base import FedAvg, Round, Verdict, rescaled
from fedml_filterfl.defenses.common.geometry import add_noise, clipping


@register_defense("crfl")
class CRFL(FedAvg):
    """Clips the norm of the whole global model, and sends it out with noise."""

    class Settings(Options):
        bound: PositiveFloat | None = None
        """Largest L2 norm of the model. By default 2 + 0.1 × round, FedML's schedule for MNIST."""
        stddev: NonNegativeFloat = 0.01
        """Standard deviation of the noise on each parameter."""

    settings: Settings

    def cautions(self) -> list[str]:
        """Say what is missing, and what has not been tuned."""
        cautions = ["'crfl' trains as CRFL does, but certifies nothing."]
        if not self.settings.bound:
            cautions.append("The default bound of 'crfl' suits only small models: set crfl_bound.")
        return cautions

    def before_broadcast(self, weights: Weights, round: int, generator: torch.Generator) -> Weights:
        """Perturb the last round's model. The final model thus gets no noise."""
        names = Layout.of(self.setup.model).parameters if round > 1 else ()
        return add_noise(weights, names, self.settings.stddev, generator)

    def aggregate(self, round: Round) -> Verdict:
        """Average, then clip."""
        verdict = super().aggregate(round)
        norm = torch.linalg.vector_norm(round.layout.flatten(verdict.weights), dtype=torch.float64)
        factor = float(clipping(norm, self.settings.bound or 2 + 0.1 * round.number))
        clipped = {name: verdict.weights[name] * factor for name in round.layout.parameters}
        return Verdict(verdict.weights | clipped, rescaled(verdict.decisions, repeat(factor)))
