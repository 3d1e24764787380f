"""A study file, and the runs that it expands to."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from fedml_filterfl.core.component import Options
from fedml_filterfl.core.errors import InputError, suggest, unknown_name
from fedml_filterfl.runs.folder import RunFolder
from fedml_filterfl.runs.identity import Identity
from fedml_filterfl.runs.replayable import check_defenses
from fedml_filterfl.settings import fedml_files, files
from fedml_filterfl.settings.config import Config, check_config
from fedml_filterfl.studies.places import Places
from fedml_filterfl.studies.published import matches, read_published

MAX_RUNS = 10_000


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _lower_keys(mapping: dict[Any, Any]) -> dict[str, Any]:
    lowered = {str(key).strip().lower(): value for key, value in mapping.items()}
    if len(lowered) < len(mapping):
        raise ValueError("a key stands twice, in different letter case")
    return lowered


Axis = Annotated[list[Any], BeforeValidator(_listed), Field(min_length=1)]


class Variant(Options):
    """The parts of a study that its small variant may replace."""

    base: str = "mnist"
    settings: dict[str, Any] = Field(default_factory=dict)
    grid: dict[str, Axis] = Field(default_factory=dict)
    pretrain: dict[str, Any] | None = None
    replay: Axis | None = None

    @model_validator(mode="before")
    @classmethod
    def _any_case(cls, given: Any) -> Any:
        return _lower_keys(given) if isinstance(given, dict) else given

    @field_validator("settings", "grid")
    @classmethod
    def _keys_in_any_case(cls, given: dict[str, Any]) -> dict[str, Any]:
        return _lower_keys(given)


class Study(Variant):
    """A study file."""

    small: Variant | None = None


class Stage(IntEnum):
    """What a run is for. Each stage needs the one before, and only the last is in the table."""

    PRETRAINING, RECORDING, ATTACK, RESULT = range(4)


@dataclass(frozen=True)
class Run:
    """One run of a study, with ``run_dir`` set."""

    case: str
    """The values that it takes from the grid, as text."""
    config: Config
    identity: Identity
    published: Mapping[str, float]
    """The paper's figures for this case, if the study has them."""
    stage: Stage = Stage.RESULT
    source: Run | None = None
    """The run that it replays."""

    @property
    def folder(self) -> RunFolder:
        """Where it goes."""
        assert self.config.settings.run_dir is not None
        return RunFolder(self.config.settings.run_dir)

    @property
    def name(self) -> str:
        """Its folder's name."""
        return self.folder.path.name


def study_presets() -> dict[str, Path]:
    """Return the studies that ship with the package, by name."""
    return files.presets("studies")


def locate_study(name: str) -> Path:
    """Find a study given as a file or by name."""
    path, presets = Path(name).expanduser(), study_presets()
    if path.is_file():
        return path
    if name.lower() in presets:
        return presets[name.lower()]
    raise InputError(
        f"there is no file {path}, and it is an {unknown_name('study', name, presets)}"
    )


def expand(path: Path, out: Path, overrides: Mapping[str, Any], small: bool = False) -> list[Run]:
    """Return the study's runs, all checked, in the order of their stages.

    An override of an axis replaces that axis: by its items if it is a list. The runs that start
    from a pretrained model get their lasting names only once that model is there.
    """
    study, overrides = _read(path, small), dict(overrides)
    axes = study.grid | ({"defense_type": study.replay} if study.replay else {})
    if study.replay and "defense_type" in study.grid:
        raise InputError(f"{path} has 'replay', so it names its defenses there, not in its grid")
    for key in overrides.keys() & axes.keys():
        # In a study that replays, naming an item keeps the settings that go with it.
        known = {str(i.get(key)): i for i in axes[key] if study.replay and isinstance(i, dict)}
        axes[key] = [known.get(str(item), item) for item in _listed(overrides.pop(key))]
    count = math.prod(map(len, axes.values()))
    defenses, grid = axes.pop("defense_type") if study.replay else None, axes
    if not 0 < count <= MAX_RUNS:
        raise InputError(f"{path} expands to {count} runs; a study may have 1 to {MAX_RUNS}")
    planner = _Planner(path, out.absolute(), study, overrides)

    runs: list[Run] = []
    problems: list[str] = []
    for combination in itertools.product(*grid.values()):
        try:
            case, first = planner.case(dict(zip(grid, combination, strict=True)))
            runs += first + (planner.replays(case, defenses) if defenses else [planner.plan(case)])
        except InputError as error:
            problems += error.problems
    if problems:
        raise InputError(*dict.fromkeys(problems))
    by_stage = sorted(runs, key=lambda run: run.stage)
    return list({run.name: run for run in by_stage}.values())


def _settings(key: str, item: Any) -> dict[str, Any]:
    """Return what one item of an axis sets."""
    return files.flatten(item) if isinstance(item, dict) else {key: item}


def _read(path: Path, small: bool) -> Variant:
    try:
        study = Study.model_validate(files.read_yaml(path))
    except ValidationError as error:
        raise InputError(
            *(
                f"{path}: unknown key '{item['loc'][-1]}'; a study has base, settings, grid, "
                f"pretrain, replay and small.{suggest(str(item['loc'][-1]), Study.model_fields)}"
                if item["type"] == "extra_forbidden"
                else f"{path}: {'.'.join(map(str, item['loc']))}: {item['msg']}"
                for item in error.errors()
            )
        ) from error
    if not small:
        return study
    if study.small is None:
        raise InputError(f"{path} has no 'small' variant")
    changes = study.small.model_dump(exclude_unset=True)
    merged = {name: getattr(study, name) | changes.get(name, {}) for name in ("settings", "grid")}
    return study.model_copy(update=changes | merged)


class _Planner:
    """Turns one case of the grid into a checked run."""

    def __init__(self, path: Path, out: Path, study: Variant, overrides: Mapping[str, Any]) -> None:
        self._places = Places(out)
        self._folder, self._study, self._overrides = path.parent, study, overrides
        self._bases: dict[str, tuple[Path, dict[str, Any]]] = {}
        self._pretrained: dict[str, Run] = {}
        self._table = path.with_suffix(".csv")

    @cached_property
    def _published(self) -> list[tuple[dict[str, str], dict[str, float]]]:
        """Read once a run's plugins are loaded, as their settings may be columns."""
        return read_published(self._table)

    def case(self, items: Mapping[str, Any]) -> tuple[dict[str, Any], list[Run]]:
        """Return the settings that an item of each axis makes, and any pretraining for them."""
        case: dict[str, Any] = {}
        context, pretrain = {}, self._study.pretrain
        for key, item in items.items():
            if isinstance(item, dict) and "pretrain" in (item := _lower_keys(item)):
                pretrain, context = item.pop("pretrain"), files.flatten(item)
            case |= _settings(key, item)
        if pretrain is None:
            return case, []
        if not isinstance(pretrain, dict):
            raise InputError(f"pretrain takes a mapping of settings, not {pretrain!r}")
        key = repr((context, pretrain))
        if key not in self._pretrained:
            self._pretrained[key] = self.plan(context, files.flatten(pretrain), Stage.PRETRAINING)
        first = self._pretrained[key]
        return {"initial_model": str(first.folder.path / "model.safetensors")} | case, [first]

    def replays(self, case: Mapping[str, Any], defenses: Sequence[Any]) -> list[Run]:
        """Return a recording with no attack, the case's attack on it, and each defense's replay."""
        recorded = {"defense_type": "none", "record_uploads": True}
        runs = [self.plan(case, recorded | {"attack_type": "none"}, Stage.RECORDING)]
        if (attack := self.plan(case, recorded, Stage.ATTACK, runs[0])).config.attacks:
            runs.append(attack)
        source = runs[-1]
        for item in defenses:
            own = _settings("defense_type", item)
            runs.append(self.plan({**case, **own}, {"record_uploads": False}, source=source))
            check_defenses(runs[-1].config)
        return runs

    def plan(
        self,
        case: Mapping[str, Any],
        fixed: Mapping[str, Any] | None = None,
        stage: Stage = Stage.RESULT,
        source: Run | None = None,
    ) -> Run:
        """Return one run. What is ``fixed`` wins over the overrides too."""
        layers = [files.flatten(self._study.settings), dict(case), dict(self._overrides)]
        layers.append(dict(fixed or {}))
        names = [layer.pop("base") for layer in layers if "base" in layer]
        folder, values = self._base(str(names[-1]) if names else self._study.base)
        for layer in layers:
            values = files.apply_overrides(values, layer)
            if "plugins" in layer:
                folder = Path() if layer is layers[2] else self._folder
        config = check_config(values, folder)
        label = {
            Stage.PRETRAINING: "pretraining",
            Stage.RECORDING: f"{config.settings.dataset}-recording",
            Stage.ATTACK: f"{config.settings.dataset}-{config.settings.attack_type}-recording",
        }.get(stage, config.label)
        config, identity = self._places.place(config, label, source.identity if source else None)
        labels = identity.labels()
        published = next((f for where, f in self._published if matches(where, labels)), {})
        unsaid = ("initial_model", "attack_") if stage == Stage.RECORDING else "initial_model"
        text = " ".join(
            f"{key}={value}" for key, value in case.items() if not key.startswith(unsaid)
        )
        return Run(text, config, identity, published, stage, source)

    def _base(self, name: str) -> tuple[Path, dict[str, Any]]:
        if name not in self._bases:
            beside = self._folder / Path(name).expanduser()
            path = files.locate(beside if beside.is_file() else name)
            self._bases[name] = path.parent, fedml_files.with_defaults(files.read_settings(path))
        return self._bases[name]
