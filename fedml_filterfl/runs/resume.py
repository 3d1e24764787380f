"""Deciding which run ``--resume`` continues, and whether it may."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fedml_filterfl.errors import InputError
from fedml_filterfl.privacy import planned_turns
from fedml_filterfl.runs.folder import DEFAULT_PARENT, RunFolder, check_vacant
from fedml_filterfl.settings import files
from fedml_filterfl.settings.backend import PLACEMENT_KEYS
from fedml_filterfl.settings.config import Config, check_config


def result_settings(config: Config) -> dict[str, Any]:
    """Return the settings that decide the result. Files may move; the data is checked apart."""
    values = files.flatten(config.document())
    values["plugins"] = [Path(plugin).name for plugin in config.settings.plugins]
    if config.settings.ldp_epsilon:  # by default it follows comm_round, and it sets the noise
        values["ldp_turns"] = planned_turns(config.settings)
    return {k: v for k, v in values.items() if k not in PLACEMENT_KEYS | {"data_cache_dir"}}


def differences(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """Describe each key whose value in ``second`` is not that in ``first``."""
    return [
        f"{key} is {second[key]}, not {first[key]}"
        for key in first
        if key in second and first[key] != second[key]
    ]


def prepare(config: Config, resume: bool) -> tuple[Config, RunFolder | None]:
    """Check ``run_dir`` before any data is loaded.

    Returns:
        The config with the folder to resume, and that folder if there is nothing left to do.
    """
    config = _find_run(config) if resume else config
    path = config.settings.run_dir
    if resume and path and (folder := RunFolder(path)).started:
        check_resumable(config, folder)
        return config, folder if _is_complete(config, folder) else None
    check_vacant(path)
    return config, None


def check_resumable(config: Config, folder: RunFolder) -> None:
    """Refuse a config that is not the run's own, but for more rounds and for where it runs."""
    if changes := _changes(config, folder):
        raise InputError(
            f"cannot resume {folder.path} with a changed config: {'; '.join(changes)}. "
            "Only a higher comm_round, the backend and the devices may differ."
        )


def _is_complete(config: Config, folder: RunFolder) -> bool:
    """Tell, without loading any data, whether a resumable run has nothing left to do."""
    saved, settings = folder.settings(), config.settings
    same_files = saved["data_cache_dir"] == str(settings.data_cache_dir)
    return folder.finished and same_files and saved["comm_round"] == settings.comm_round


def _find_run(config: Config) -> Config:
    """Give a config with no ``run_dir`` the newest folder under ``runs/`` that it can resume."""
    if config.settings.run_dir:
        return config
    saved = DEFAULT_PARENT.absolute().glob(f"{config.label}*/config.yaml")
    for path in sorted(saved, key=lambda path: path.stat().st_mtime, reverse=True):
        if not _changes(config, RunFolder(path.parent)):
            settings = config.settings.model_copy(update={"run_dir": path.parent})
            return replace(config, settings=settings)
    return config


def _changes(config: Config, folder: RunFolder) -> list[str]:
    stored = files.read_settings(folder.path / "config.yaml")
    values = {key: value for key, value in stored.items() if key not in PLACEMENT_KEYS}
    plugins = values.get("plugins", [])
    try:
        # Checked again, so that a key which is newer than the run gets its default.
        saved = result_settings(check_config(values | {"plugins": config.settings.plugins}))
    except InputError as error:
        return [f"its config.yaml does not fit this one ({error})"]
    saved["plugins"] = [Path(p).name for p in ([plugins] if isinstance(plugins, str) else plugins)]
    saved["comm_round"] = max(saved["comm_round"], config.settings.comm_round)
    return differences(saved, result_settings(config))
