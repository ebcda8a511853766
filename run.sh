#!/usr/bin/env bash
# Sets up, then runs the stages on one node or many: check, caches, training, report.
# docs/clusters.md lists the variables. Paths are relative to where you stand, so training never changes folder.
set -eo pipefail
true 3>&2 || exec 2>/dev/null # a stream that is closed would give its number to the next file that is opened
true 2>/dev/null 3>&1 || exec >/dev/null
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)

usage="usage: bash run.sh                      every stage, on built-in worlds or on DATA_ROOT, then a report
       bash run.sh STAGE [flags]        tokenizer, ctrlworld, jepa or moe; the flags go to the trainer
       bash run.sh my_idea.py [flags]   a copy of a trainer
       bash run.sh check DATASET        what a dataset holds, and what is wrong with it
       bash run.sh setup | doctor | test | play | label | policy | agent | collect | evaluate | share | report
       bash run.sh bench | copy DIR | --version
docs/clusters.md lists the variables; \`bash run.sh STAGE --help\` lists the flags."

fail() {
    echo "error: $1" >&2
    exit 2
}

# ------------------------------------------------------------------------------------------------------------ set-up

env_file=${ENV_FILE:-${FACT_ENV_FILE:-}}
if [ -n "$env_file" ]; then
    [ -f "$env_file" ] || fail "ENV_FILE $env_file does not exist"
    case $env_file in /*) ;; *) env_file=./$env_file ;; esac
    failed=
    trap 'fail "ENV_FILE $env_file ended with status $?, at: ${failed:-an exit, or a syntax error}"' EXIT
    trap 'failed=${failed:-$BASH_COMMAND}' ERR
    set -a
    # shellcheck source=/dev/null
    . "$env_file"
    set +a
    trap - EXIT ERR
fi

export DATA_ROOT=${DATA_ROOT:-${TREX_DATA_ROOT:-}} CACHE_DIR=${CACHE_DIR:-${FACT_CACHE_DIR:-}}

arguments=("$@")
target=
case ${1:-} in
"" | -*) ;;
*) target=$1 && shift ;;
esac
for word in "$@"; do
    case $word in -h | --help) asks_for_help=1 ;; esac
done
if [ "$target" = help ] || { [ -z "$target" ] && [ -n "${asks_for_help:-}" ]; }; then
    echo "$usage"
    exit 0
fi

if [ "${1:-}" = --version ] && [ -z "$target" ]; then
    sed -n 's/^version = "\(.*\)"/flatworld \1/p' "$root/pyproject.toml"
    exit 0
fi

python=
for candidate in "${PYTHON:-python}" python3 python3.13 python3.12 python3.11; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        python=$candidate
        break
    fi
done
[ -n "$python" ] || fail "flatworld needs Python 3.11 or later: put one on PATH, or set PYTHON"

# Started in the background of another script, a shell ignores SIGINT and may not trap it. Python may undo that.
if "$python" -I -c 'import signal, sys; sys.exit(signal.getsignal(signal.SIGINT) != signal.SIG_IGN)'; then
    restart='import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])'
    exec "$python" -I -c "$restart" "$BASH" "$root/run.sh" "${arguments[@]}"
fi

case $target in
test | bench) [ -d "$root/tests" ] || fail "$target comes with a git checkout, not with a wheel or a copy" ;;
esac
if [ "$target" = test ]; then
    python=$("$python" -P "$root/support/launch/setup.py" formats pretrained dev)
    cd "$root"
    "$python" -m ruff check .
    "$python" -m ruff format --check .
    PATH="$(dirname "$python"):$PATH" shellcheck run.sh .ci/run docs/*.sbatch docs/*.sh
    "$python" -m mypy & # beside the tests, which leave a core idle as they start
    types=$!
    "$python" -m pytest -n 3 --dist loadgroup "$@" # many tests wait for a signal or a browser
    wait "$types" || { echo "error: mypy has found errors, which are above the tests' results" >&2 && exit 1; }
    exit 0
fi

# The active Python if it has what we need (clusters bring their own torch), else .venv.
python=$("$python" -P "$root/support/launch/setup.py")
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1

case $target in
setup) echo "ready: $python" && exit 0 ;;
play | label | policy | agent | collect | evaluate | share | report | bench | doctor)
    exec "$python" -P -m "tools.$target" "$@"
    ;;
check) exec "$python" "$root/data.py" check "$@" ;;
copy) exec "$python" -P -m tools.lay_out "$@" ;;
"") script=$root/train_ctrlworld.py ;;
tokenizer | ctrlworld | jepa | moe) script=$root/train_$target.py ;;
*.py) script=$target ;;
*) fail "$target is not a stage, a script or a tool"$'\n'"$usage" ;;
esac
[ -f "$script" ] || fail "$script does not exist"
[ -z "${asks_for_help:-}" ] || exec "$python" "$script" --help

# ---------------------------------------------------------------------------------------------------------- torchrun

# A signal goes on to torchrun, and from there to the ranks, which save. A second Ctrl-C does not wait for that.
child='' background='' signal='' interrupted=''
forward() {
    if [ "$1" = INT ] && [ "$signal" = INT ]; then
        background=''
        exit 130 # torchrun sees that we have gone, and kills the ranks
    fi
    signal=$1
    interrupted=yes
    [ -z "$child" ] || kill -s "$1" "$child" 2>/dev/null || true
    [ -z "$background" ] || kill -s TERM "$background" 2>/dev/null || true
}

# This sets `status` to that of a process, when it has ended.
wait_for() {
    interrupted=yes
    while [ -n "$interrupted" ]; do # a signal ends the wait, and not the process
        interrupted=''
        wait "$1" && status=0 || status=$?
    done
}

exit_if_signalled() {
    [ -z "$signal" ] || exit $((128 + $(kill -l "$signal")))
}

launches=0
torchrun() {
    launches=$((launches + 1))
    exit_if_signalled
    # support/launch/torchrun.py is torch's own launcher, with true exit statuses.
    env ${threads:+"OMP_NUM_THREADS=$threads"} FLATWORLD_LAUNCHER=$$ "$python" -P -m support.launch.torchrun \
        --nnodes="$nodes" --node_rank="$node_rank" --nproc_per_node="$ranks" \
        --master_addr="$address" --master_port="$port" --rdzv_id="$job/$launches" \
        -- "$@" <&0 &
    child=$!
    wait_for "$child"
    child=''
    [ "$status" = 0 ] || exit "$status"
}

say() {
    echo "$1" | tee -a "$FLATWORLD_LOG" || true
}

# On a CPU, one stage may train beside others. Its output is shown when it has ended.
finish_background() {
    [ -n "$background" ] || return 0
    wait_for "$background"
    background=''
    say "$(<"$plan/background.log")"
    exit_if_signalled
    [ "$status" = 0 ] || exit "$status"
}

clean_up() {
    if [ -n "$background" ]; then # another stage has failed or was stopped, and this one saves first
        kill -s TERM "$background" 2>/dev/null || true
        wait_for "$background"
    fi
    rm -rf "$plan"
}

# ------------------------------------------------------------------------------------------------------------ stages

# 1. Check the flags and the data. This writes the plan, as shell variables: job.sh, and a file for each stage to run.
plan=$(mktemp -d)
trap clean_up EXIT
"$python" -P -m tools.stages "$plan" "$target" "$script" "$@"
declare output_dir nodes node_rank ranks address port job name has_cache_step threads in_background
declare -a folders flags
# shellcheck source=/dev/null
. "$plan/job.sh"

export FLATWORLD_LOG=$output_dir/train_node$node_rank.log FLATWORLD_STOPPED=$plan/stopped FLATWORLD_BEGAN
ulimit -Sn hard 2>/dev/null || ulimit -Sn 10240 2>/dev/null || true # more open files, where that is allowed
# glibc would hand each large tensor's memory back to the system, and fetching it again takes a tenth of a CPU's step.
export MALLOC_MMAP_THRESHOLD_=${MALLOC_MMAP_THRESHOLD_:-33554432}
export MALLOC_TRIM_THRESHOLD_=${MALLOC_TRIM_THRESHOLD_:-268435456}
trap 'forward TERM' TERM
trap 'forward INT' INT
trap 'forward USR1' USR1
trap 'forward HUP' HUP

for stage in "$plan"/stage_*.sh; do
    [ -f "$stage" ] || break
    # shellcheck source=/dev/null
    . "$stage"
    [ -n "$threads" ] || finish_background
    FLATWORLD_BEGAN=$(date +%s)

    if [ -n "$in_background" ]; then
        say "== $name: training in the background"
        echo "== $name: the output of its training" >"$plan/background.log"
        OMP_NUM_THREADS=$threads FLATWORLD_LAUNCHER=$$ "$python" "$script" "${flags[@]}" >>"$plan/background.log" 2>&1 &
        background=$!
        continue
    fi

    # 2. Caches, built by all the devices of all the nodes.
    if [ -n "$has_cache_step" ]; then
        say "== $name: caches"
        torchrun "$script" "${flags[@]}" --cache_only
    fi

    # 3. Training, which continues from the last checkpoint.
    say "== $name: training"
    torchrun "$script" "${flags[@]}"
    [ ! -e "$FLATWORLD_STOPPED" ] || break # by --max_wall_hours
done

# 4. The report.
if [ -z "$target" ] && [ "$node_rank" = 0 ]; then
    say "== report"
    begun=()
    for folder in "${folders[@]}"; do
        [ ! -f "$folder/config.json" ] || begun+=("$folder")
    done
    "$python" -P -m tools.report "${begun[@]}" --to "$output_dir/report.html" | tee -a "$FLATWORLD_LOG"
fi
