"""What happens as Python starts: FedML gets its stand-ins, and its command ``fedml run CONFIG``.

FedML has no plugin mechanism. No file of its own changes, so uninstalling us leaves it whole.
"""

import os
import sys

TYPE_CHECKING = False  # importing ``typing`` would slow every program's start
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec

FEDML_RUN_WORDS = frozenset(
    "list logs status stop --help -h --api_key -k --version -v --platform -pf".split()  # noqa: SIM905
)
"""The subcommands and options of FedML's own ``fedml run``."""


def install() -> None:
    """Watch for FedML's import, and take over the command if it is ``fedml run CONFIG``."""
    sys.meta_path.insert(0, _Finder())
    if is_our_run(sys.argv):
        # FedML's script takes its ``cli`` from this module, and so has no need to import FedML.
        sys.modules["fedml.cli.cli"] = entry = type(sys)("fedml.cli.cli")
        vars(entry)["cli"] = _run


def is_our_run(argv: Sequence[str]) -> bool:
    """Tell whether a command line is ``fedml run`` with anything but FedML's own words."""
    return (
        len(argv) > 2
        and os.path.basename(argv[0]).removesuffix(".exe") == "fedml"  # noqa: PTH119
        and argv[1] == "run"
        and argv[2].partition("=")[0] not in FEDML_RUN_WORDS
    )


def _run() -> None:
    from pkgutil import resolve_name

    del sys.modules["fedml.cli.cli"]
    resolve_name("fedml_filterfl.commands.main:main")()


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "fedml":
            return None
        from fedml_filterfl.adapter.stand_ins import find_spec

        return find_spec(name, path)
