"""SLSGD (Xie et al., 2019): a moving average of the global model and the trimmed mean."""

from pydantic import Field

from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.core.updates import weighted_mean
from fedml_filterfl.defenses.base import Round, Verdict
from fedml_filterfl.defenses.trimmed_mean import TrimmedMean


@register_defense("slsgd")
class SLSGD(TrimmedMean):
    """Moves the global model part of the way to the trimmed mean."""

    class Settings(TrimmedMean.Settings):
        rate: float = Field(1.0, gt=0, le=1)
        """α, the trimmed mean's weight against the previous model."""

    settings: Settings

    @classmethod
    def server_rates(cls, settings: Settings) -> tuple[float, float]:
        """α shortens the whole step."""
        return settings.rate, settings.rate

    def aggregate(self, round: Round) -> Verdict:
        """Take the moving average."""
        verdict, rate = super().aggregate(round), self.settings.rate
        weights = weighted_mean([round.previous, verdict.weights], [1 - rate, rate])
        return Verdict(weights, verdict.decisions)
