#!/usr/bin/env bash
# Collect, train, imagine, repeat: bash docs/online.sh Pendulum-v1 5. The same command resumes. See docs/gym.md.
set -euo pipefail
if [ $# != 2 ]; then
    echo "usage: bash docs/online.sh ENV_ID ROUNDS. docs/gym.md lists its variables." >&2
    exit 2
fi
world=gym:$1 rounds=$2 seed=${SEED:-0}
steps=${STEPS:-2000} episodes=${EPISODES:-20} # to collect in each round, and to score its agent on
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
stop_if_signalled() {
    [ -n "$signal" ] || return 0
    echo "the loop was stopped: the same command continues it" || true
    exit $((128 + $(kill -l "$signal")))
}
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

figure() { grep -m1 "\"$1\":" "$2" | tr -d ' ,' | cut -d: -f2; }
pixels=(--no_state --size 128)
brief=(--preset tiny --held_out 0.04 --eval_every 0 --save_every 0 --eval_batches 1 --dino none)
# Each keypoint has a feature beside its position, which can show a small angle better than positions do.
tokenizer=(--n_latents 8 --d_bottleneck 3 --d_model 16 --depth 1 --latent_noise 0.04
    --seq_len 3 --batch_size 6 --smoothness 0.01 --straightness 0.01 --shift "${SHIFT:-0}")
model=(--d_model 128 --depth 3 --num_history 2 --past_actions --text_cond false --miss_rate 0 --redraw false
    --outcome_steps 500 --train_chunks 16 --unroll_after 0 --current_noise 0.05 --no_sample_video)
agent=(--width 96 --lr 4e-3 --horizon 4 --lifetime 12 --discount 0.97 --latent_noise 0.1
    --velocities --action_noise 0.7 --explore 0.1 --saturation 2e-4 --episodes 1)

policy=random last='' rows=round,true_steps,true_return,imagined_return
tokenizer_steps=1200 tokenizer_lr=6e-3 model_steps=1500 # in the first round; later ones fine-tune
# The first agent explores, or else the first trick that earns a reward would crowd better ones out of the data.
# Later ones stay a little curious, so that they go on searching if they have found no reward.
curiosity=1 agent_steps=600
for round in $(seq "$rounds"); do
    echo "== round $round of $rounds: collect, then train a tokenizer, a world model and an agent"
    here=$OUTPUT_DIR/round-$round
    if [ "$round" = "$rounds" ]; then # this agent collects nothing, and is the result
        curiosity=0 agent_steps=1200 model_steps=2000
    fi
    if [ ! -f "$here/agent/scores.json" ]; then
        mkdir -p "$here"
        run collect "$policy" "$world" "$DATA_ROOT" "${pixels[@]}" --until $((steps + steps * round)) --explore 0.1 \
            --json "$here/data.json"
        # About 25 frames a second. With more, what an action does in one frame is too small to see.
        fps=$(figure fps "$DATA_ROOT/collected.json")
        stride=(--frame_stride $((${fps%.*} < 25 ? 1 : (${fps%.*} + 12) / 25)))
        run tokenizer "${brief[@]}" "${stride[@]}" "${tokenizer[@]}" --out "$here/tokenizer" \
            --max_steps "$tokenizer_steps" --lr "$tokenizer_lr" ${last:+--init "$last/tokenizer"}
        run ctrlworld "${brief[@]}" "${stride[@]}" "${model[@]}" --vae "$here/tokenizer" --out "$here" \
            --max_steps "$model_steps" ${last:+--init "$last"}
        run agent "$here" "${agent[@]}" --max_steps "$agent_steps" --curiosity "$curiosity" --out "$here/agent"
    fi
    [ -f "$here/true.json" ] ||
        run collect "agent:$here/agent" "$world" "${pixels[@]}" --episodes "$episodes" --json "$here/true.json"

    rows+=$'\n'$round,$(figure dataset_steps "$here/data.json"),$(figure return "$here/true.json")
    rows+=,$(figure return "$here/agent/scores.json")
    echo "$rows" | tee "$OUTPUT_DIR/rounds.csv"
    best=$(echo "$rows" | tail -n +2 | LC_ALL=C sort -t, -k3,3g -k1,1n | tail -n 1 | cut -d, -f1)
    ln -sfn "round-$best" "$OUTPUT_DIR/best"
    policy=agent:$here/agent last=$here
    tokenizer_steps=200 tokenizer_lr=1e-3 model_steps=1000 curiosity=0.1
done
