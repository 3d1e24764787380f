"""Checking that FedML is there. It installs apart, as its declared dependencies cannot be met."""

import shlex
import sys
from importlib.metadata import distributions
from importlib.util import find_spec

from fedml_filterfl.core.errors import InputError

FEDML_VERSION = "0.9.6"


def require_fedml() -> None:
    """Refuse to go on without the one release that the adapter is written for."""
    found = next((package.version for package in distributions(name="fedml")), None)
    if found != FEDML_VERSION:
        installer = [sys.executable, "-m", "pip", "install"]
        if not find_spec("pip"):  # an environment that uv has made
            installer = ["uv", "pip", "install", "--python", sys.executable]
        raise InputError(
            f"this needs FedML {FEDML_VERSION}, but {found or 'none'} is installed. Run:\n"
            f"  {shlex.join([*installer, '--no-deps', f'fedml=={FEDML_VERSION}'])}"
        )
