"""Backdoor attacks and defenses for FedML.

Names load on first use, so that importing the package costs nothing and needs no FedML.
"""

TYPE_CHECKING = False  # every program's start imports this module, so it does without ``typing``
if TYPE_CHECKING:
    from typing import Any

__version__ = "0.6.0"

_MODULES = {
    "adapter.launch": ["run"],
    "adapter.script": ["register"],
    "attacks.base": ["AttackRound", "Goal", "TrainingRule", "Trigger", "Untargeted"],
    "core.component": ["Options"],
    "core.errors": ["InputError", "RunFailed"],
    "core.registry": ["register_attack", "register_dataset", "register_defense", "register_model"],
    "data.base": ["ImageData"],
    "defenses.base": ["Decision", "Defense", "Round", "Setup", "Verdict"],
    "defenses.filterfl.library": ["Filter"],
    "learning.training": ["LocalRound", "Recipe", "fit"],
    "settings.attack": ["SameAs"],
    "settings.config": ["load_config"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
