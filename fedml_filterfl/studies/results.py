"""Finding runs on disk, and grouping those that differ only in their seed."""

import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fedml_filterfl.core.digests import UNREADABLE
from fedml_filterfl.core.errors import InputError, suggest
from fedml_filterfl.runs.folder import STATUS_FOLDER, RunFolder, read_json
from fedml_filterfl.runs.identity import SEED_KEYS, Identity
from fedml_filterfl.settings import Settings

STATUS_FORMAT = 2
"""Version 1 has settings in place of an identity."""
LEADING_KEYS = ("dataset", "model", "attack_type", "defense_type")
# Their defaults depend on the attack, so that they would differ between any two.
TUNING_KEYS = {
    f"attack_{name}"
    for name in ("anneal", "epochs", "learning_rate", "poison_rate", "pool_data", "scale")
}


@dataclass(frozen=True)
class Result:
    """One run, finished or not."""

    folder: RunFolder
    identity: Identity
    summary: Mapping[str, Any] | None = None
    failure: str | None = None
    published: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def settings(self) -> dict[str, str]:
        """Its identity as text."""
        return self.identity.labels()


@dataclass(frozen=True)
class Group:
    """Runs of one experiment with different seeds."""

    settings: Mapping[str, str]
    results: Sequence[Result]

    @property
    def finished(self) -> list[Result]:
        """The runs that have results."""
        return [result for result in self.results if result.summary]

    def figure(self, name: str) -> tuple[float | None, float | None]:
        """Return the mean over seeds, and the sample standard deviation if there are two."""
        values = [
            r.summary[name] for r in self.results if r.summary and r.summary.get(name) is not None
        ]
        mean = statistics.fmean(values) if values else None
        return mean, statistics.stdev(values) if len(values) > 1 else None


def find_results(folders: Iterable[Path]) -> list[Result]:
    """Read every run in or under the folders, and those that a sweep has yet to finish."""
    found: dict[Path, Result] = {}
    pretraining = set()
    for folder in map(Path.resolve, folders):
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder")
        for path in sorted(folder.rglob("config.yaml")):
            if (path.parent / "decisions.csv").is_file():
                found.setdefault(path.parent, _read_run(RunFolder(path.parent)))
        for path in sorted(folder.rglob(f"{STATUS_FOLDER}/*-seed*.json")):
            status, place = read_status(path), path.parents[1] / path.stem
            run = found.get(place) or Result(RunFolder(place), status["identity"])
            if run.identity.contents is None:  # its status may know the plugins' version
                settings = {**status["identity"].settings, **run.identity.settings}
                run = replace(run, identity=Identity(settings))
            found[place] = replace(run, failure=status["failure"], published=status["published"])
            if status["pretraining"]:
                pretraining.add(place)
    if not found:
        raise InputError("no runs were found there")
    return [result for place, result in found.items() if place not in pretraining]


def read_status(path: Path) -> dict[str, Any]:
    """Read what a sweep has noted of one run."""
    status = read_json(path, STATUS_FORMAT, "failure", "published", "pretraining")
    if status["format_version"] == 1:
        return status | {"identity": Identity.unrecorded(status["settings"])}
    return status | {"identity": Identity(**status["identity"])}


def _read_run(folder: RunFolder) -> Result:
    summary = folder.results() if folder.finished else None
    if summary:
        steps = ["defense"] + ["train"] * (summary["ma"] is not None)  # a replay's is not a round's
        summary |= {f"{s}_seconds": summary["seconds"][s] / summary["rounds"] for s in steps}
    return Result(folder, folder.identity(), summary)


def group_results(results: Sequence[Result], pooled: Collection[str] = ()) -> list[Group]:
    """Group runs whose identities agree in all but the seed and the ``pooled`` keys."""
    pooled = ["data" if key == "data_cache_dir" else key for key in pooled]
    keys = {key for result in results for key in result.settings}
    if unknown := sorted(set(pooled) - keys):
        raise InputError(*(f"no run has the setting '{k}'.{suggest(k, keys)}" for k in unknown))
    free = {*SEED_KEYS, *pooled, *["data_cache_dir"] * ("data" in pooled)}
    if "attack_target" in pooled:  # also as a defense is told it in a run with no attack
        free |= {key for key in keys if key.endswith("_attack_target")}
    members: dict[frozenset[tuple[str, str]], list[Result]] = defaultdict(list)
    seen: dict[frozenset[tuple[str, str]], Result] = {}
    for result in results:
        items = frozenset(result.settings.items())
        if result.summary and (twin := seen.setdefault(items, result)) is not result:
            raise InputError(
                f"{twin.folder.path} and {result.folder.path} have the same settings and seed; "
                "counting both would understate the spread. Name only one of them."
            )
        members[frozenset(item for item in items if item[0] not in free)].append(result)
    names = _names_of_contents(members.values())
    groups = [
        Group({key: names.get((key, value), value) for key, value in settings}, runs)
        for settings, runs in members.items()
    ]
    order = differing_keys(groups)
    return sorted(groups, key=lambda g: [_natural(g.settings.get(key, "")) for key in order])


def _names_of_contents(groups: Iterable[Sequence[Result]]) -> dict[tuple[str, str], str]:
    """Label each digest with the name of a file that has had that content."""
    names: dict[tuple[str, str], str] = {}
    for run, *_ in groups:
        unnamed = {*(run.identity.contents or {}).items()} - names.keys()
        settings = run.folder.settings() if unnamed and run.folder.started else {}
        for key, digest in unnamed:
            paths = settings.get("data_cache_dir" if key == "data" else key) or []
            first = [Path(path).name for path in ([paths] if isinstance(paths, str) else paths)][:1]
            names[key, digest] = " ".join([*first, digest if digest == UNREADABLE else digest[:8]])
    return names


def differing_keys(groups: Sequence[Group]) -> list[str]:
    """Return the settings that tell the groups apart.

    A setting of an attack or a defense counts only if it differs between users of that algorithm.
    """
    keys = sorted({key for group in groups for key in group.settings})
    keys.sort(key=lambda key: LEADING_KEYS.index(key) if key in LEADING_KEYS else len(LEADING_KEYS))
    defenses = {name for group in groups for name in group.settings["defense_type"].split(", ")}

    def differs(key: str) -> bool:
        values = defaultdict(set)
        for settings in (group.settings for group in groups):
            values[_scope(key, settings, defenses)].add(settings.get(key))
        return any(len(found) > 1 for found in values.values())

    return [key for key in keys if differs(key)]


def _scope(key: str, settings: Mapping[str, str], defenses: Collection[str]) -> object:
    """Return what two groups must share for ``key`` to be compared between them."""
    if key == "plugin_code":
        return "identity" in settings, *(settings[name] for name in LEADING_KEYS)
    if key in ("identity", "replay_of"):
        return None
    if key == "data":
        return settings["dataset"], settings.get("image_size"), "identity" in settings
    if key in ("revision", "data_cache_dir", "plugins") or key.endswith("_revision"):
        return key in settings
    if key in ("partition_alpha", "partition_top_up"):
        return settings["partition_method"]
    if key in Settings.model_fields and key not in TUNING_KEYS:
        return key != "attack_type" and key.startswith("attack_") and "attack_target" in settings
    if key.startswith(tuple(f"{name}_" for name in defenses)):
        return settings["defense_type"]
    return settings["attack_type"], settings.get("attack_schedule")


def _natural(text: str) -> tuple[int, float, str]:
    """Sort ``none`` first, then numbers by value, then words."""
    if re.fullmatch(r"-?\d+(\.\d+)?(e-?\d+)?", text):
        return 1, float(text), ""
    return (0 if text in ("", "none") else 2), 0, text
