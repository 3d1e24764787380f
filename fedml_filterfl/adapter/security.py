"""Our defenses and attacks in FedML's defender and attacker slots.

FedML has no registry: each slot holds one object with a chain of ``if``s over names. These
subclasses take the slots. Once a run is attached they serve it; until then they act as FedML's.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fedml.core import FedMLAttacker, FedMLDefender

from fedml_filterfl.attacks.adversary.coalition import Adversary
from fedml_filterfl.core.registry import ATTACKS, DEFENSES
from fedml_filterfl.core.updates import Weights
from fedml_filterfl.rounds.client import Upload
from fedml_filterfl.rounds.server import Server

FedMLUploads = list[tuple[int, Weights]]
"""FedML's form of a round: sample counts and weights, with no client ids."""


class Defender(FedMLDefender):
    """Hands FedML's aggregation step to the server round, in both of FedML's conventions."""

    server: Server | None = None
    arrivals: Sequence[Upload] = ()
    """The round's uploads in FedML's order. The engine sets it, as FedML's list has no ids."""

    def init(self, args: Any) -> None:
        """FedML calls this again and again, with every aggregator that it builds."""
        name = str(getattr(args, "defense_type", "")).strip().lower()
        if self.server:
            self.is_enabled = True  # with no defense too: uploads are still screened and recorded
            self.defense_type = name if getattr(args, "enable_defense", True) else None
        elif not all(part.strip() in {*DEFENSES.names(), "none"} for part in name.split(",")):
            super().init(args)

    def defend(
        self,
        raw_client_grad_list: FedMLUploads,
        base_aggregation_func: Any = None,
        extra_auxiliary_info: Any = None,
    ) -> Any:
        """Screen, defend and aggregate."""
        if not self.server:
            return super().defend(raw_client_grad_list, base_aggregation_func, extra_auxiliary_info)
        uploads = [
            replace(upload, samples=samples, weights=weights)
            for upload, (samples, weights) in zip(self.arrivals, raw_client_grad_list, strict=True)
        ]
        return OrderedDict(self.server.aggregate(uploads))

    def defend_on_aggregation(self, *args: Any, **kwargs: Any) -> Any:
        """Do the same for a ``ServerAggregator``."""
        return (self.defend if self.server else super().defend_on_aggregation)(*args, **kwargs)

    def defend_before_aggregation(self, raw_client_grad_list: FedMLUploads, **kwargs: Any) -> Any:
        """Leave the list alone: a defense of ours does everything in one step."""
        if self.server:
            return raw_client_grad_list
        return super().defend_before_aggregation(raw_client_grad_list, **kwargs)

    def defend_after_aggregation(self, global_model: Weights) -> Any:
        """Leave the model alone, likewise."""
        return global_model if self.server else super().defend_after_aggregation(global_model)

    def get_malicious_client_idxs(self) -> list[int]:
        """Return the positions of the uploads that this round has excluded so far."""
        if not self.server:
            return super().get_malicious_client_idxs()
        excluded = {client for client, d in self.server.decisions.items() if d.excluded}
        return [slot for slot, upload in enumerate(self.arrivals) if upload.client in excluded]

    def get_benign_client_idxs(self, client_idxs: list[int]) -> list[int]:
        """Return the other positions."""
        malicious = self.get_malicious_client_idxs()
        return [slot for slot in client_idxs if slot not in malicious]


class Attacker(FedMLAttacker):
    """Holds the run's adversary, for the ``ClientTrainer`` to use."""

    adversary: Adversary | None = None

    def init(self, args: Any) -> None:
        """FedML calls this again and again, with every trainer and aggregator that it builds."""
        name = str(getattr(args, "attack_type", "")).strip().lower()
        if self.adversary or name in ATTACKS.names():
            # FedML's own stages stay off, also for a name that it shares with us.
            self.is_enabled = False
        else:
            super().init(args)

    def is_attack_enabled(self) -> bool:
        """Tell whether anybody attacks in this run."""
        return self.adversary is not None or super().is_attack_enabled()


def take_slots(server: Server | None = None, adversary: Adversary | None = None) -> None:
    """Put new objects of ours in FedML's two slots, attached to a run if one is given."""
    FedMLDefender._defender_instance = defender = Defender()
    FedMLAttacker._attacker_instance = attacker = Attacker()
    defender.server, defender.is_enabled, attacker.adversary = server, bool(server), adversary


@contextmanager
def slots_taken(server: Server | None, adversary: Adversary | None) -> Iterator[None]:
    """Attach the two slots to a run for as long as it lasts. A worker has no server."""
    take_slots(server, adversary)
    try:
        yield
    finally:
        take_slots()
