"""Who the attackers are, in which rounds they poison, and how far they scale."""

from collections.abc import Mapping, Sequence

import torch

from fedml_filterfl.core import seeds
from fedml_filterfl.core.errors import InputError
from fedml_filterfl.settings import Settings


def draw_attackers(settings: Settings, total: int) -> list[int]:
    """Return the malicious clients, in ascending order."""
    count = int(settings.attack_malicious_fraction * total + 0.5)
    if not count:
        raise InputError(
            f"attack_malicious_fraction ({settings.attack_malicious_fraction}) of {total} "
            "clients is nobody; for a run with no attack, set attack_type to none"
        )
    order = torch.randperm(total, generator=seeds.generator(settings.random_seed, "attackers"))
    return sorted(order[:count].tolist())


class Schedule:
    """The attack's timetable. It follows from the config alone, so it has no state."""

    def __init__(
        self, settings: Settings, sizes: Sequence[int], usable: Mapping[int, int], roles: int
    ) -> None:
        """
        Args:
            settings: with the attack's defaults resolved.
            sizes: every client's number of images.
            usable: for each attacker, in ascending order, the images that it could poison.
            roles: how many attackers the trigger takes.
        """
        self._settings, self._sizes = settings, sizes
        self.able = [client for client, images in usable.items() if images]
        """The attackers that have something to poison."""
        self._others = sorted(set(range(len(sizes))) - set(self.able))
        self._first = max(1, settings.attack_start_round)
        self._last = settings.attack_stop_round or settings.comm_round
        self._check(len(usable), roles)
        self.shots: dict[int, int] = {}
        """In the single schedule, the attacker of each round: its role's best supplied."""
        if settings.attack_schedule == "single":
            for role in range(roles):
                holders = list(usable)[role::roles]
                self.shots[self._first + role] = max(holders, key=lambda c: (usable[c], sizes[c]))

    def _check(self, attackers: int, roles: int) -> None:
        settings = self._settings
        if attackers < roles:
            raise InputError(
                f"the trigger has {roles} pieces, but only {attackers} clients are malicious"
            )
        if not self.able:
            raise InputError(
                f"none of the {attackers} malicious clients owns an image that "
                f"{settings.attack_type} can poison"
            )
        if forced := settings.attack_per_round:
            honest = settings.client_num_per_round - forced
            if forced > len(self.able) or not 0 <= honest <= len(self._others):
                raise InputError(
                    f"attack_per_round is {forced}, but there are {len(self.able)} attackers and "
                    f"{len(self._others)} other clients for {settings.client_num_per_round} places"
                )

    def poisons(self, round: int, client: int) -> bool:
        """Tell whether ``client``, if it takes part in ``round``, attacks."""
        if self.shots:
            return self.shots.get(round) == client
        return self._first <= round <= self._last and client in self.able

    def enlist(self, round: int, sampled: Sequence[int]) -> list[int]:
        """Return the round's clients: the sampled ones, with as few replaced as possible."""
        forced = self._settings.attack_per_round
        if round in self.shots:
            groups = [([self.shots[round]], 1)]
            groups.append(([c for c in sampled if c != self.shots[round]], len(sampled) - 1))
        elif forced and self._first <= round <= self._last:
            groups = [(self.able, forced), (self._others, len(sampled) - forced)]
        else:
            return list(sampled)
        generator = seeds.generator(self._settings.random_seed, "enlist", round)
        present, clients = set(sampled), []
        for group, places in groups:
            order = [group[i] for i in torch.randperm(len(group), generator=generator).tolist()]
            clients += sorted(order, key=lambda client: client not in present)[:places]
        return sorted(clients)

    def scale(self, clients: Sequence[int], attackers: Sequence[int]) -> float:
        """Return the round's factor. With ``auto``, the attackers' mean replaces the model."""
        if self._settings.attack_scale != "auto":
            return self._settings.attack_scale
        if self._settings.client_weighting == "samples":
            return sum(self._sizes[c] for c in clients) / sum(self._sizes[c] for c in attackers)
        return len(clients) / len(attackers)
