#!/usr/bin/env bash
# Sets up .venv on first use, then:
#   ./run.sh              runs the demo
#   ./run.sh test [ARGS]  runs the tests
#   ./run.sh ARGS         runs 'filterfl ARGS'
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv

fail() { printf '%s\n' "$@" >&2; exit 2; }

# FedML installs only on Python 3.10 and 3.11. Debian ships ensurepip apart from Python.
usable() {
    "$1" -c 'import ensurepip, sys; sys.exit(sys.version_info[:2] not in [(3, 10), (3, 11)])' \
        >/dev/null 2>&1
}

find_python() {
    local python tool
    if [ -n "${PYTHON:-}" ]; then
        usable "$PYTHON" || fail "PYTHON=$PYTHON is not Python 3.10 or 3.11 with the venv module."
        echo "$PYTHON"
        return
    fi
    for python in python3.11 python3.10 python3 python "$root/.python/bin/python" \
        "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/3.1[01]*/bin/python; do
        if usable "$python"; then echo "$python"; return; fi
    done
    if command -v uv >/dev/null && uv python install 3.11 >&2; then
        python=$(uv python find --no-project --managed-python 3.11 || true)
        if usable "$python"; then echo "$python"; return; fi
    fi
    for tool in micromamba mamba conda; do
        if command -v "$tool" >/dev/null && "$tool" create --yes --quiet --prefix "$root/.python" \
            --override-channels --channel conda-forge python=3.11 pip >&2; then
            echo "$root/.python/bin/python"
            return
        fi
    done
    fail "FedML needs Python 3.10 or 3.11, and none was found. Install one of these and try again:" \
        "  Python 3.11 (apt install python3.11 python3.11-venv, or brew install python@3.11)" \
        "  uv or conda, through which this script will fetch Python 3.11" \
        "Or name an interpreter: PYTHON=/path/to/python3.11 ./run.sh"
}

wanted="$root $(cat "$root/pyproject.toml" "$root/setup.py" | cksum)"
if [ "$(cat "$venv/.installed" 2>/dev/null)" != "$wanted" ]; then
    if ! usable "$venv/bin/python"; then
        [ ! -e "$venv" ] || fail "$venv is not a Python 3.10 or 3.11 environment: move it away."
        python=$(find_python)
        "$python" -m venv "$venv"
    fi
    echo "Installing into $venv. PyTorch is large, so this takes a few minutes." >&2
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "${root}[dev]"
    echo "$wanted" >"$venv/.installed"
fi

export PATH=$venv/bin:$PATH
case "${1:-demo}" in
test) cd "$root" && exec python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile "${@:2}" ;;
*) exec filterfl "${@:-demo}" ;;
esac
