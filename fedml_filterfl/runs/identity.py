"""What makes two runs the same: their settings, the contents that they read, and revisions.

No path is part of it. Resuming, sweeps, reports and the processes of one run all compare this.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fedml_filterfl.core.digests import digest
from fedml_filterfl.core.registry import DEFENSES
from fedml_filterfl.settings import Settings, files
from fedml_filterfl.settings.backend import PLACEMENT_KEYS
from fedml_filterfl.settings.config import Config
from fedml_filterfl.settings.optimizers import unread_keys

REVISION = 1
"""Of what all runs share: partition, built-in models, local training, averaging and testing.

Raise it when a change to those changes results. An attack or a defense has its own ``revision``.
"""
SEED_KEYS = frozenset({"random_seed", "data_of_seed"})
"""What may differ between the runs that a report averages."""
DEFAULTS = Settings().model_dump(mode="json")


@dataclass(frozen=True)
class Identity:
    """A run's identity. One from a release before 0.5 has only settings."""

    settings: Mapping[str, Any]
    """As resolved, but for those that name files or say where the run happens."""
    contents: Mapping[str, str] | None = None
    """Digests: of ``data``, of ``plugin_code``, and for each key that names files, of those."""
    revisions: Mapping[str, str] = field(default_factory=dict)
    """Under ``revision`` and ``<algorithm>_revision``. ``1+2`` is a run that spans two."""

    @classmethod
    def of(cls, config: Config, contents: Mapping[str, str]) -> Identity:
        """Return the identity of a run of ``config`` that reads ``contents``."""
        left_out = {*PLACEMENT_KEYS, "data_cache_dir", "plugins", *contents}
        values = files.flatten(config.document())
        if not config.settings.enable_attack:  # the attack's keys then count for nothing else
            told = [name for name in config.defenses if DEFENSES[name].needs_target]
            values |= {f"{name}_attack_target": values["attack_target"] for name in told}
        revisions = {"revision": str(REVISION)} | {
            f"{name}_revision": str(kind.revision) for name, kind, _ in config.algorithms()
        }
        return cls({k: v for k, v in values.items() if k not in left_out}, contents, revisions)

    @classmethod
    def unrecorded(cls, settings: Mapping[str, Any]) -> Identity:
        """Return what is known of a run that has stored only its settings, paths included."""
        values = files.EARLIER_DEFAULTS | dict(settings)
        return cls({key: value for key, value in values.items() if key not in PLACEMENT_KEYS})

    def labels(self) -> dict[str, str]:
        """Return it as text by key, without what cannot change the result."""
        # A key that is newer than a run counts as having had its default.
        newer = DEFAULTS.keys() - PLACEMENT_KEYS - {"data_cache_dir"}
        values = {key: DEFAULTS[key] for key in newer} | dict(self.settings)
        del values["defaults"]  # what it stands for is in the other settings
        if not values.pop("enable_attack"):
            values = {key: value for key, value in values.items() if not key.startswith("attack_")}
            values["attack_type"] = "none"
        if not values.pop("enable_defense"):
            values["defense_type"] = "none"
        if values.get("ldp_epsilon") is None:
            values = {key: value for key, value in values.items() if not key.startswith("ldp_")}
        elif values["attack_type"] == "none":
            values["ldp_clients"] = "all"  # everyone is honest
        if values["partition_method"] == "homo":
            del values["partition_alpha"], values["partition_top_up"]
        for key in unread_keys(values["federated_optimizer"], values["server_optimizer"]):
            del values[key]
        values |= {"identity": "unrecorded"} if self.contents is None else self.contents
        values |= self.revisions
        return {key: _text(values[key]) for key in sorted(values) if values[key] not in (None, [])}

    def digest(self) -> str:
        """Return a digest of it all."""
        return digest(self.labels())

    def differences(self, other: Identity, free: Collection[str] = ()) -> list[str]:
        """Describe what ``other`` has changed, but for the keys in ``free``."""
        ours, theirs = self.labels(), other.labels()
        read = {*(self.contents or ()), *(other.contents or ())}
        keys = [key for key in ours | theirs if key not in free]
        return [
            f"{_CONTENTS.get(key, f'the content of {key}')} has changed"
            if key in read
            else f"{key} is {theirs.get(key, 'unset')}, not {ours.get(key, 'unset')}"
            for key in keys
            if ours.get(key) != theirs.get(key)
            and (key in read or key in self.settings or key in DEFAULTS or key in self.revisions)
        ]

    def continued_as(self, now: Identity) -> Identity:
        """Return the identity of this run once ``now`` has resumed it."""
        if self.contents is None:
            return replace(
                self, settings={**self.settings, "comm_round": now.settings["comm_round"]}
            )
        spans = {
            key: [*self.revisions.get(key, r).split("+"), r] for key, r in now.revisions.items()
        }
        return replace(now, revisions={k: "+".join(dict.fromkeys(r)) for k, r in spans.items()})

    def faults(self) -> list[str]:
        """Say why the run's results cannot be used, if the release that began it was at fault."""
        # The key `defaults` came with the fix.
        if self.settings.get("dataset") != "fedml:mnist" or "defaults" in self.settings:
            return []
        return [
            "The release that began this run trained fedml:mnist on its test images, so the "
            "results are not valid. Run it anew."
        ]

    def cautions(self) -> list[str]:
        """Say what is wrong, unknown or mixed."""
        if self.contents is None:
            return [
                *self.faults(),
                "A release before 0.5 began this run and recorded no identity, so the data, files "
                "and code that it read are unknown. It is averaged only with others like it.",
            ]
        return self.faults() + [
            f"It was resumed after a change that alters results: {key} is {spanned}."
            for key, spanned in self.revisions.items()
            if "+" in spanned
        ]


_CONTENTS = {
    "data": "the data",
    "data_of_seed": "the data of this seed",
    "plugin_code": "the code of a plugin, or a file that it reads,",
}


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
