"""Deciding which run ``--resume`` continues, and whether it may."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.runs import extension
from fedml_filterfl.runs.folder import DEFAULT_PARENT, RunFolder, check_vacant
from fedml_filterfl.runs.identity import Identity
from fedml_filterfl.settings import files
from fedml_filterfl.settings.backend import PLACEMENT_KEYS
from fedml_filterfl.settings.config import Config, check_config

Identify = Callable[[Config], Identity]


def prepare(config: Config, resume: bool, identify: Identify) -> tuple[Config, RunFolder | None]:
    """Check ``run_dir`` before anything starts.

    Returns:
        The config with the folder to resume, and that folder if there is nothing left to do.
    """
    config = _find_run(config, identify) if resume else config
    path = config.settings.run_dir
    if not (resume and path and (folder := RunFolder(path)).started):
        check_vacant(path)
        return config, None
    config = as_begun(config, folder)
    if not (folder.finished or folder.in_sweep):
        return config, None  # it is checked once the data is loaded, which spares loading it twice
    check_resumable(config, identify(config), folder)
    rounds = config.settings.comm_round
    if (stored := folder.settings())["comm_round"] == rounds:
        # With no identity, only its checkpoint can tell whether data from elsewhere is the same.
        moved = stored["data_cache_dir"] != str(config.settings.data_cache_dir)
        doubtful = moved and folder.identity().contents is None
        doubtful |= config.settings.record_uploads and not stored.get("record_uploads")
        return config, folder if folder.finished and not doubtful else None
    if folder.in_sweep:  # which keeps its own run
        longer = path.with_name(f"{path.name}-{rounds}rounds")
        if not longer.exists():
            extension.fork(folder, longer)
        return prepare(config.updated(run_dir=longer), resume, identify)
    return config, None


def as_begun(config: Config, folder: RunFolder) -> Config:
    """Go on recording, and keep an older run's defaults, unless the config says otherwise."""
    stored = folder.settings()
    if stored.get("record_uploads") and "record_uploads" not in config.settings.model_fields_set:
        config = config.updated(record_uploads=True)
    shot = stored["enable_attack"] and stored["attack_schedule"] == "single"
    if (
        shot
        and folder.identity().contents is None
        and config.settings.comm_round > stored["comm_round"]
    ):
        stays = f"the shot stays in round {stored['attack_start_round']}; a new run may shoot later"
        config = replace(config, notices=(*config.notices, stays))
    older = files.EARLIER_DEFAULTS.keys() - config.settings.model_fields_set
    return config.updated(**{k: stored.get(k, files.EARLIER_DEFAULTS[k]) for k in older})


def check_resumable(config: Config, identity: Identity, folder: RunFolder) -> None:
    """Refuse a run that is not the folder's own, but for more rounds and for where it runs."""
    if faults := folder.identity().faults():
        raise InputError(f"cannot resume {folder.path}. {' '.join(faults)}")
    if changes := changes_from(folder, config, identity):
        advice = (
            "Only a higher comm_round, the backend, the devices and the files' places may differ."
        )
        if "attack_start_round" in config.derived and "attack_start_round" in str(changes):
            advice = (
                "A single shot falls in a run's last tenth, so the longer run would shoot later. "
                "To keep the shot where it was, set attack_start_round to that round."
            )
        if config.settings.defaults == "fedml" and folder.settings().get("defaults") != "fedml":
            advice = "It began with our defaults, not FedML's: add defaults=filterfl."
        raise InputError(f"cannot resume {folder.path}: {'; '.join(changes)}. {advice}")


def changes_from(folder: RunFolder, config: Config, identity: Identity) -> list[str]:
    """Say how a run differs from the one in ``folder``, if by more than further rounds."""
    stored = folder.identity()
    free = {*stored.revisions, *identity.revisions, *files.RETIRED_KEYS}
    if stored.contents is None:
        try:
            stored = replace(_checked_again(folder, config), contents=identity.contents)
        except InputError as error:
            return [f"its config.yaml does not fit this one ({error})"]
        free |= {*(identity.contents or ())}
        if stored.settings.get("ldp_turns") is None:
            free.add("ldp_turns")
            if (
                config.settings.ldp_epsilon
                and stored.settings["comm_round"] != config.settings.comm_round
            ):
                return ["ldp_turns would change with comm_round, and so would the noise"]
    if stored.settings["comm_round"] <= config.settings.comm_round:
        free.add("comm_round")
    return stored.differences(identity, free)


def _checked_again(folder: RunFolder, config: Config) -> Identity:
    """Read a run with no identity, so that each key which is newer than it gets its default."""
    stored = files.read_settings(folder.path / "config.yaml")
    values = {key: value for key, value in stored.items() if key not in PLACEMENT_KEYS}
    return Identity.of(check_config(values | {"plugins": config.settings.plugins}), {})


def _find_run(config: Config, identify: Identify) -> Config:
    """Give a config with no ``run_dir`` the newest folder under ``runs/`` that it can resume."""
    if config.settings.run_dir:
        return config
    saved = DEFAULT_PARENT.absolute().glob(f"{config.label}*/config.yaml")
    for path in sorted(saved, key=lambda path: path.stat().st_mtime, reverse=True):
        own = as_begun(config, folder := RunFolder(Path(path.parent)))
        if not changes_from(folder, own, identify(own)):
            return own.updated(run_dir=folder.path)
    return config
