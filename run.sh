#!/usr/bin/env bash
# Sets up .venv on first use, then:
#   ./run.sh              runs the demo
#   ./run.sh test [ARGS]  runs the tests
#   ./run.sh ARGS         runs 'filterfl ARGS'
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv
fetched=$root/.python
read -r version <"$root/.python-version"

fail() { printf '%s\n' "$@" >&2; exit 2; }

# Debian ships ensurepip apart from Python.
usable() {
    "$1" -c "import ensurepip, sys; sys.exit('%d.%d' % sys.version_info[:2] != '$version')" \
        >/dev/null 2>&1
}

through_uv() {
    "$1" python install --quiet --no-bin "$version" >&2 &&
        "$1" python find --no-project --managed-python "$version"
}

find_python() {
    local python tool
    if [ -n "${PYTHON:-}" ]; then
        usable "$PYTHON" || fail "PYTHON=$PYTHON is not Python $version with the venv module."
        echo "$PYTHON"
        return
    fi
    for python in "python$version" python3 python "$fetched/bin/python" \
        "${PYENV_ROOT:-${HOME:-}/.pyenv}/versions/$version".*/bin/python; do
        if usable "$python"; then echo "$python"; return; fi
    done
    echo "Python $version is not installed; fetching it." >&2
    if command -v uv >/dev/null && through_uv uv; then return; fi
    for tool in micromamba mamba conda; do
        if command -v "$tool" >/dev/null && rm -rf "$fetched" && "$tool" create --yes --quiet \
            --prefix "$fetched" --override-channels --channel conda-forge "python=$version" >&2; then
            echo "$fetched/bin/python"
            return
        fi
    done
    # Any Python can install uv, which can fetch the right one.
    if command -v python3 >/dev/null && python3 -m venv --clear "$fetched" >&2 &&
        "$fetched/bin/pip" install --quiet uv >&2 && through_uv "$fetched/bin/uv"; then return; fi
    fail "Python $version was neither found nor fetched. Install it, uv or conda, and try again." \
        "Or name an interpreter: PYTHON=/path/to/python$version ./run.sh"
}

wanted="$root $version $(cat "$root/pyproject.toml" "$root/setup.py" | cksum)"
if [ "$(cat "$venv/.installed" 2>/dev/null)" != "$wanted" ] || [ ! -x "$venv/bin/python" ]; then
    if ! usable "$venv/bin/python"; then
        [ ! -e "$venv" ] || [ -f "$venv/pyvenv.cfg" ] || [ -z "$(ls -A "$venv")" ] ||
            fail "$venv holds something other than a virtual environment: move it away."
        python=$(find_python)
        "$python" -m venv --clear "$venv"
    fi
    echo "Installing into $venv. PyTorch is large, so this takes a few minutes." >&2
    "$venv/bin/python" -m ensurepip >/dev/null  # uv makes environments without pip
    install=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts)
    "${install[@]}" --editable "${root}[dev]"
    "${install[@]}" --no-deps fedml==0.9.6  # its own pins cannot be met on this Python
    echo "$wanted" >"$venv/.installed"
fi

export PATH=$venv/bin:$PATH
case "${1:-demo}" in
test) cd "$root" && exec python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile "${@:2}" ;;
*) exec filterfl "${@:-demo}" ;;
esac
