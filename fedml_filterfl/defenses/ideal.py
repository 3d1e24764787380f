"""A yardstick, not a defense: what perfect detection would achieve."""

from collections.abc import Collection

from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.defenses.base import Decision, Defense, Round, Verdict


@register_defense("ideal")
class Ideal(Defense):
    """A yardstick that is told who attacks, and drops exactly them."""

    def cautions(self) -> list[str]:
        """Label the results."""
        return ["'ideal' is a yardstick, not a defense: the simulator tells it who attacks."]

    def aggregate_knowing(self, round: Round, poisoned: Collection[int]) -> Verdict:
        """The server calls this in place of ``aggregate``, for this very class and no other."""
        decisions = [
            Decision(1.0, True, reason="told by the simulator")
            if client in poisoned
            else Decision(0.0)
            for client in round.clients
        ]
        return Verdict(round.average(decisions), decisions)
