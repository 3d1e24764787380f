"""A defense of your own: exclude updates that are far longer than the median update."""

from fedml_filterfl import Decision, Defense, Options, Round, Verdict, register_defense


@register_defense("norm_gate")
class NormGate(Defense):
    """Excludes updates far longer than the median."""

    class Settings(Options):
        limit: float = 2.0
        """Longest update accepted, in medians. In a config, this is norm_gate_limit."""

    def aggregate(self, round: Round) -> Verdict:
        norms = round.updates.norm(dim=1)  # one row for each upload
        scores = (norms / norms.median().clamp(min=1e-12)).tolist()
        decisions = [Decision(score, excluded=score > self.settings.limit) for score in scores]
        return Verdict(round.average(decisions), decisions)
