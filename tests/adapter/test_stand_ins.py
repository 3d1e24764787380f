"""FedML beside today's libraries: each stand-in is needed, and so is each declared dependency."""

import json
import re
import shlex
import sys
import tomllib
from importlib.metadata import packages_distributions
from types import SimpleNamespace

import pytest

from fedml_filterfl.adapter import hook, installed, stand_ins
from tests.support import ROOT, command, invoke

GRPC = "fedml.core.distributed.communication.grpc.grpc_comm_manager"
FAULTS = {
    "fedml.computing.scheduler.comm_utils.sys_utils": "No module named 'pkg_resources'",
    "fedml.core.mlops.system_stats": "No module named 'wandb.sdk.internal",
    f"{GRPC}_pb2": "Descriptors cannot be created directly",
}
IMPORTS = f"""\
import builtins, importlib, json, pkgutil, sys
real, seen = builtins.__import__, set()
def record(name, globals=None, locals=None, fromlist=(), level=0):
    if not level and (globals or {{}}).get("__name__", "").partition(".")[0] == "fedml":
        seen.add(name.partition(".")[0])
    return real(name, globals, locals, fromlist, level)
builtins.__import__ = record
import fedml.cli.cli, {GRPC}
import fedml.core.distributed.communication.mpi.com_manager
import fedml.core.distributed.communication.mqtt_s3_mnn
import fedml_filterfl.adapter as adapter
for module in pkgutil.iter_modules(adapter.__path__, "fedml_filterfl.adapter."):
    importlib.import_module(module.name)
print(json.dumps([sorted(seen - set(sys.stdlib_module_names)), "pkg_resources" in sys.modules]))
"""


@pytest.mark.parametrize("module", FAULTS)
def test_fedml_does_not_load_without_the_stand_in(module):
    script = f"from {stand_ins.__name__} import CHANGES; del CHANGES[{module!r}]; import {GRPC}"
    assert FAULTS[module] in command("python", "-c", script).stderr


def test_what_fedml_imports_is_declared_and_nothing_more():
    result = command("python", "-c", IMPORTS)
    assert (result.returncode, result.stderr) == (0, "")
    modules, leaked = json.loads(result.stdout.splitlines()[-1])
    assert not leaked

    def names(requirements):
        return {re.match(r"[\w.-]+", name)[0].lower().replace("_", "-") for name in requirements}

    text, owners = (ROOT / "pyproject.toml").read_text(), packages_distributions()
    imported = names(owners[m][0] for m in modules if m not in ("fedml", "pkg_resources"))
    project = tomllib.loads(text)["project"]
    extras = [name for extra in project["optional-dependencies"].values() for name in extra]
    assert imported <= names(project["dependencies"] + extras)
    for_fedml = project["dependencies"][project["dependencies"].index("boto3") :]
    assert names(for_fedml) - imported == {"setuptools"}


def test_the_grpc_messages_keep_fedmls_wire_format():
    from fedml.core.distributed.communication.grpc.grpc_comm_manager_pb2 import CommRequest

    assert CommRequest(client_id=3, message=b"hi").SerializeToString() == b"\x08\x03\x12\x02hi"


@pytest.mark.parametrize("found", [[], ["0.8.30"]], ids=["absent", "another version"])
@pytest.mark.parametrize("words", ["run demo", "demo", "sweep table2 --small"])
def test_without_the_right_fedml_a_run_gives_the_command(found, words, monkeypatch, tmp_path):
    packages = [SimpleNamespace(version=version) for version in found]
    monkeypatch.setattr(installed, "distributions", lambda name: iter(packages))
    result = invoke(*words.split())
    assert result.exit_code == 2
    assert shlex.split(result.stderr.splitlines()[-1]) == [
        *(sys.executable, "-m", "pip", "install", "--no-deps", "fedml==0.9.6")
    ]
    assert not list(tmp_path.iterdir())


def test_fedmls_own_run_subcommands_stay():
    from fedml.cli.modules.run import fedml_run

    options = {name for option in fedml_run.params for name in option.opts}
    assert {*fedml_run.commands, *options} == hook.FEDML_RUN_WORDS
    assert not any(hook.is_our_run(["fedml", "run", word]) for word in hook.FEDML_RUN_WORDS)
    assert not hook.is_our_run(["python", "run", "demo"])
    shown = command("fedml", "run", "--help").stdout
    assert all(word in shown for word in ("list", "logs", "status", "stop", "fedml run CONFIG"))
    missing = command("fedml", "run", "--cf", "nothing.yaml")
    assert (missing.returncode, "nothing.yaml" in missing.stderr) == (2, True)


def test_pythons_start_loads_nothing_for_us_but_the_hook():
    script = "import sys; print(*sorted(m for m in sys.modules if m.startswith('fedml')))"
    assert command("python", "-c", script).stdout.split() == [
        "fedml_filterfl",
        "fedml_filterfl.adapter",
        "fedml_filterfl.adapter.hook",
    ]
