#!/usr/bin/env bash
# Sets up, then trains on one node or many. `bash run.sh help` gives the commands, docs/clusters.md the variables.
# The logic is in support/launch.py. Paths are relative to where you stand, so this script never changes folder.
set -eo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)

fail() {
    echo "error: $1" >&2
    exit 2
}

env_file=${ENV_FILE:-${FACT_ENV_FILE:-}}
if [ -n "$env_file" ]; then
    [ -f "$env_file" ] || fail "ENV_FILE $env_file does not exist"
    case $env_file in /*) ;; *) env_file=./$env_file ;; esac
    set -a
    # shellcheck source=/dev/null
    . "$env_file"
    set +a
fi

python=
for candidate in "${PYTHON:-python}" python3 python3.13 python3.12 python3.11; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        python=$candidate
        break
    fi
done
[ -n "$python" ] || fail "flatworld needs Python 3.11 or later: put one on PATH, or set PYTHON"

# The active Python if it has what we need (clusters bring their own torch), else .venv.
case ${1:-} in
test)
    [ -d "$root/tests" ] || fail "the tests come with a git checkout, not with a wheel or a copy"
    python=$("$python" -P "$root/support/setup.py" pretrained dev)
    shift
    cd "$root"
    "$python" -m ruff check .
    "$python" -m ruff format --check .
    "$python" -m mypy
    PATH="$(dirname "$python"):$PATH" shellcheck run.sh .ci/run docs/*.sbatch
    exec "$python" -m pytest -n 2 --dist loadgroup "$@"
    ;;
setup)
    python=$("$python" -P "$root/support/setup.py")
    echo "ready: $python"
    ;;
*)
    python=$("$python" -P "$root/support/setup.py")
    PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" exec "$python" -P -m support.launch "$@"
    ;;
esac
