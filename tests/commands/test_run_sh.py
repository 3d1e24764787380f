"""``run.sh`` with a stand-in for Python, so that nothing is installed."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT

PYTHON = """\
#!/bin/sh
echo "$*" >>"$HOME/calls"
if [ "$2" = venv ]; then
    rm -rf "$4" && mkdir -p "$4/bin" && cp "$0" "$4/bin/python" && cp "$0" "$4/bin/filterfl"
fi
"""


@pytest.fixture
def run_sh(tmp_path):
    for name in ("run.sh", "pyproject.toml", "setup.py", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    Path("bin").mkdir()
    for tool in ("cat", "cksum", "cp", "dirname", "ls", "mkdir", "rm"):
        Path("bin", tool).symlink_to(shutil.which(tool))
    bare = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)}
    words = [shutil.which("bash"), "run.sh"]
    return lambda: subprocess.run(words, env=bare, capture_output=True, text=True)


def program(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    Path(path).chmod(0o755)


def test_with_no_python_it_says_what_to_install(run_sh):
    result = run_sh()
    assert (result.returncode, "Python 3.14" in result.stderr) == (2, True)
    assert not Path(".venv").exists()


def test_an_environment_of_another_python_is_rebuilt_once(run_sh):
    program("bin/python3.14", PYTHON)
    program(".venv/bin/python", "#!/bin/sh\nexit 1\n")
    Path(".venv/pyvenv.cfg").write_text("version = 3.11.2\n")
    assert (run_sh().returncode, run_sh().returncode) == (0, 0)
    calls = Path("calls").read_text()
    assert (calls.count("-m venv --clear"), calls.count("--no-deps fedml==0.9.6")) == (1, 1)
    assert calls.endswith("demo\ndemo\n")


def test_a_folder_that_is_no_environment_is_left_alone(run_sh):
    program("bin/python3.14", PYTHON)
    program(".venv/notes.txt", "mine")
    assert run_sh().returncode == 2
    assert Path(".venv/notes.txt").read_text() == "mine"
