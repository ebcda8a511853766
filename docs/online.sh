#!/usr/bin/env bash
# Collect, train, imagine, repeat: bash docs/online.sh CartPole-v1 5. The same command resumes. See docs/gym.md.
set -euo pipefail
world=gym:${1:?usage: online.sh ENV_ID ROUNDS} rounds=${2:?usage: online.sh ENV_ID ROUNDS} seed=${SEED:-0}
export OUTPUT_DIR=${OUTPUT_DIR:-out/online-${1//[^A-Za-z0-9]/-}-$seed}
export DATA_ROOT=$OUTPUT_DIR/episodes CACHE_DIR=${CACHE_DIR:-$OUTPUT_DIR/cache}

# The folder is locked for as long as this script, or a stage of it, lives.
mkdir -p "$OUTPUT_DIR"
exec 9>"$OUTPUT_DIR/.online.lock"
refusal=$("${PYTHON:-python3}" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX | fcntl.LOCK_NB)' 2>&1) || true
if [[ $refusal == *BlockingIOError* ]]; then
    echo "error: another online.sh is using $OUTPUT_DIR: wait for it, or give another OUTPUT_DIR" >&2
    exit 2
fi

# A signal goes on to all of the running stage, and the loop ends when that stage has.
stage='' signal=''
forward() {
    signal=$1
    [ -z "$stage" ] || kill -s "$1" -- "-$stage" 2>/dev/null || true
}
trap 'forward TERM' TERM
trap 'forward INT' INT
trap 'forward HUP' HUP
stop_if_signalled() { [ -z "$signal" ] || exit $((128 + $(kill -l "$signal"))); }
run() {
    stop_if_signalled
    set -m # a process group of its own, so that Ctrl-C reaches it once: a second one would not wait for the save
    bash "$(dirname "$0")/../run.sh" "$@" --seed "$seed" </dev/null &
    stage=$!
    set +m
    until wait "$stage"; do # a signal ends the wait, and not the stage
        status=$?
        kill -0 "$stage" 2>/dev/null || { stop_if_signalled && exit "$status"; }
    done
    stage=''
    stop_if_signalled
}

figure() { grep -m1 "\"$1\":" "$here/$2" | tr -d ' ,' | cut -d: -f2; }
brief=(--preset tiny --eval_every 0 --save_every 0 --eval_batches 1 --dino none)
policy=random last='' rows=round,true_steps,true_return,imagined_return
for round in $(seq "$rounds"); do
    here=$OUTPUT_DIR/round-$round
    if [ ! -f "$here/agent/scores.json" ]; then
        mkdir -p "$here"
        run collect "$policy" "$world" "$DATA_ROOT" --until $((2000 + 2000 * round)) --explore 0.2 --size 128 --json "$here/data.json"
        [ -n "$last" ] || run tokenizer "${brief[@]}" --max_steps 600
        run ctrlworld "${brief[@]}" --out "$here" ${last:+--init "$last"} --max_steps 400 --train_chunks 8 \
            --num_history 3 --redraw false --no_sample_video
        run agent "$here" --out "$here/agent" ${last:+--init "$last/agent"} \
            --reads state --max_steps 250 --discount 0.98 --episodes 20
    fi
    [ -f "$here/true.json" ] || run collect "agent:$here/agent" "$world" --size 128 --json "$here/true.json"
    rows+=$'\n'$round,$(figure dataset_steps data.json),$(figure return true.json),$(figure return agent/scores.json)
    echo "$rows" | tee "$OUTPUT_DIR/rounds.csv"
    policy=agent:$here/agent last=$here
done
