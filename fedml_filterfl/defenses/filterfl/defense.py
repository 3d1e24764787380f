"""FilterFL without being told the attacker's target.

Paper: "FilterFL: Knowledge Filtering-based Data-Free Backdoor Defense for Federated Learning".

The paper's three steps and both CGANs stay. Algorithm 1's confidence test cannot tell a backdoor
from an honest client's skewed labels, so triggers are found and judged by the *new response* of
``probe.py``, sharpened against each upload, and remembered. The manual lists each departure.
"""

import math
from collections.abc import Sequence

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.core.registry import register_defense
from fedml_filterfl.core.updates import State, nest, snapshot, to_device, unnest
from fedml_filterfl.data.base import Shape
from fedml_filterfl.defenses.base import Decision, Defense, Round, Setup, Verdict
from fedml_filterfl.defenses.filterfl.blocs import Blocs
from fedml_filterfl.defenses.filterfl.migration import Origin, migrate
from fedml_filterfl.defenses.filterfl.model_exclusion import BEYOND_DOUBT, Bench
from fedml_filterfl.defenses.filterfl.probe import picture
from fedml_filterfl.defenses.filterfl.records import Strikes, Suspects
from fedml_filterfl.defenses.filterfl.settings import RecoverySettings
from fedml_filterfl.defenses.filterfl.trigger_filtering import Recovery, recover
from fedml_filterfl.learning.training import LocalRound
from fedml_filterfl.settings.types import Fraction

SMALLEST_PANEL, LARGEST_PANEL = 3, 10
WORTH_KEEPING = 0.46
"""The score of a trigger that is remembered, as a multiple of the threshold."""
LEAST_COUNTED, LEAST_FOR_PANEL = 0.1, 0.01
"""An upload whose share a bloc damps below these factors is excluded, and is no reference."""


@register_defense("filterfl")
class FilterFL(Defense):
    """Recovers triggers from the uploads alone, and excludes the uploads that answer them."""

    role = "filters"

    class Settings(RecoverySettings):
        threshold: PositiveFloat = 5.0
        """Exclude an upload whose best score is above this."""
        quantile: Fraction = 0.4
        """The quantile of the uploads' responses that counts as typical."""
        memory: NonNegativeInt = 12
        """Triggers kept for later rounds."""
        mirror: float = Field(0.6, ge=0, lt=1)
        """The largest share of a response to discount if the trigger's negative causes it too."""
        strikes: bool = True
        """Add up the evidence against each client, and keep it out while that is high."""
        damp_blocs: bool = True
        """In the first rounds, give less weight to uploads that share a suspect trigger."""
        least_share: Fraction = 0.5
        """Shorten the step if less than this share of the uploads is accepted."""

    settings: Settings
    evidence: Tensor
    """For each upload of the last round, the trigger that it scored highest on."""

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        if setup.clients_per_round < 2:
            raise InputError("filterfl compares uploads, so client_num_per_round must be 2 or more")
        self.load_state_dict(vars(Suspects.none(setup.shape)) | Origin().state_dict())

    @staticmethod
    def rehearse(
        settings: RecoverySettings, local: LocalRound, shape: Shape, classes: int
    ) -> tuple[Tensor, Tensor]:
        """Return samples and a trigger from one client's model, for an attacker who knows us."""
        device = next(local.model.parameters()).device
        setup = Setup(local.model, shape, classes, device, 2, lambda _: local.recipe)
        found = recover(settings, setup, local.received, [snapshot(local.model)], local.generator)
        return found.old.samples, found.triggers

    def state_dict(self) -> State:
        """Return the remembered triggers, strikes and bloc."""
        state = vars(self._suspects) | self._origin.state_dict()
        state |= nest("strikes", self._strikes.state_dict())
        return state | nest("bloc", self._blocs.state_dict())

    def load_state_dict(self, state: State) -> None:
        """Restore them, from this release or an earlier one."""
        state, self._origin = migrate(state)
        fields = {name: state[name] for name in Suspects.__dataclass_fields__}
        self._suspects = Suspects(**to_device(fields, self.setup.device))
        self._strikes = Strikes(unnest("strikes", state))
        self._blocs = Blocs(to_device(unnest("bloc", state), self.setup.device))

    def cautions(self) -> list[str]:
        """Report a run that two releases have judged."""
        return self._origin.cautions()

    def aggregate(self, round: Round) -> Verdict:
        """Extract knowledge, filter triggers from it, and exclude the uploads that answer one."""
        found = recover(self.settings, self.setup, round.previous, round.uploads, round.generator)
        decisions, factors = self._judge(round, found)
        weights = round.blend(self._shares(round, decisions, factors))
        pictures = {"Generated samples": (found.samples, torch.arange(self.setup.classes))}
        if len(kept := self._suspects.triggers):
            pictures["Recovered triggers"] = (picture(kept), self._suspects.classes)
        return Verdict(weights, decisions, pictures)

    @torch.no_grad()
    def _judge(self, round: Round, found: Recovery) -> tuple[list[Decision], list[float]]:
        """Step 3: give each upload its best score on any trigger, and a factor for its share."""
        settings, count = self.settings, len(round.uploads)
        self.evidence = found.triggers
        if count == 1:
            return [Decision(None, True, reason="no other upload to compare it with")], [1]
        clients = torch.tensor(round.clients, device=self.setup.device)
        proven = self._suspects.classes_over(BEYOND_DOUBT * settings.threshold)
        factors = [1.0] * count
        if settings.damp_blocs:
            factors = self._blocs.damp(round.number, found, proven).tolist()
        panel = self._panel(round, factors)
        bench = Bench(found, panel, settings.quantile, settings.mirror, settings.threshold)
        own = bench.test_own(clients)
        kept = self._suspects.joined(own, WORTH_KEEPING * settings.threshold, settings.memory)
        table = own.priority[:, None]
        if len(kept.classes):
            recalled, kept = bench.test_remembered(kept)
            recalled = recalled.where(clients[:, None] != kept.finders, -torch.inf)
            table = torch.cat([table, recalled], 1)
        self._suspects = kept

        scores, columns = table.max(1)
        rows = torch.arange(count, device=clients.device).where(columns == 0, count + columns - 1)
        self.evidence = torch.cat([own.triggers, kept.triggers])[rows]
        accused = torch.cat([own.classes, kept.classes])[rows]
        findings = round.clients, scores.tolist(), accused.tolist(), factors
        return list(map(self._decide, *findings, strict=True)), factors

    def _panel(self, round: Round, factors: Sequence[float]) -> list[int]:
        """Draw the places of the uploads that serve as references. Suspect ones come last."""
        barred = [
            self._strikes.bars(client) or factor < LEAST_FOR_PANEL
            for client, factor in zip(round.clients, factors, strict=True)
        ]
        order = torch.randperm(len(barred), generator=round.generator).tolist()
        size = min(max(barred.count(False), SMALLEST_PANEL), LARGEST_PANEL)
        return sorted(order, key=barred.__getitem__)[:size]

    def _decide(self, client: int, score: float, suspect: int, factor: float) -> Decision:
        if not math.isfinite(score):
            return Decision(None, True, reason="its outputs are not finite")
        if self.settings.strikes:
            self._strikes.add(client, score / self.settings.threshold)
        if score > self.settings.threshold:
            return Decision(score, True, suspect, "answers a recovered trigger")
        if self._strikes.bars(client):
            return Decision(score, True, suspect, "its earlier uploads answered triggers")
        if factor < LEAST_COUNTED:
            return Decision(score, True, suspect, "answers the trigger of a bloc")
        damped = "damped: it answers the trigger of a bloc" * (factor < 1)
        return Decision(score, False, suspect, damped)

    def _shares(
        self, round: Round, decisions: Sequence[Decision], factors: Sequence[float]
    ) -> list[float]:
        """Return each upload's weight in the new model. The previous model gets the rest."""
        shares = [
            0 if d.excluded else share * factor
            for d, share, factor in zip(decisions, round.shares, factors, strict=True)
        ]
        # One poisoned upload that is missed and averaged alone would plant its backdoor at once.
        total = max(sum(shares), self.settings.least_share * sum(round.shares))
        return [share and share / total for share in shares]
