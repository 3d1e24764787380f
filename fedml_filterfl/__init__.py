"""Backdoor attacks and defenses for FedML.

Names load on first use, so that importing the package costs nothing and needs no FedML.
"""

TYPE_CHECKING = False  # every program's start imports this module, so it does without ``typing``
if TYPE_CHECKING:
    from typing import Any

__version__ = "0.5.0"

_HOMES = {
    "register": "adapter.script",
    "run": "launch",
    "load_config": "settings.config",
    "Filter": "library",
    "InputError": "errors",
    "Options": "component",
    "register_attack": "registry",
    "register_dataset": "registry",
    "register_defense": "registry",
    "register_model": "registry",
    "Decision": "defenses.base",
    "Defense": "defenses.base",
    "Round": "defenses.base",
    "Verdict": "defenses.base",
    "Setup": "defenses.base",
    "TrainingRule": "attacks.base",
    "Trigger": "attacks.base",
    "ImageData": "data.base",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
