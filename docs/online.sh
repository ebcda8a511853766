#!/usr/bin/env bash
# Collect, train, imagine, repeat: bash docs/online.sh CartPole-v1 5. The same command resumes. See docs/gym.md.
set -euo pipefail
world=gym:${1:?usage: online.sh ENV_ID ROUNDS} rounds=${2:?usage: online.sh ENV_ID ROUNDS} seed=${SEED:-0}
export OUTPUT_DIR=${OUTPUT_DIR:-out/online-${1//[^A-Za-z0-9]/-}-$seed}
export DATA_ROOT=$OUTPUT_DIR/episodes CACHE_DIR=${CACHE_DIR:-$OUTPUT_DIR/cache}
run() { bash "$(dirname "$0")/../run.sh" "$@" --seed "$seed"; }
figure() { grep -m1 "\"$1\":" "$here/$2" | tr -d ' ,' | cut -d: -f2; }
brief=(--preset tiny --eval_every 0 --save_every 0 --eval_batches 1 --dino none)
policy=random last='' rows=round,true_steps,true_return,imagined_return
for round in $(seq "$rounds"); do
    here=$OUTPUT_DIR/round-$round
    if [ ! -f "$here/agent/scores.json" ]; then
        mkdir -p "$here" && rm -rf "$here/agent"
        run collect "$policy" "$world" "$DATA_ROOT" --until $((2000 + 2000 * round)) --explore 0.2 --size 128 --json "$here/data.json"
        [ -n "$last" ] || run tokenizer "${brief[@]}" --max_steps 600
        run ctrlworld "${brief[@]}" --out "$here" ${last:+--init "$last"} --max_steps 400 --train_chunks 8 \
            --past_actions --state_dynamics --redraw false --no_sample_video
        run agent "$here" --out "$here/agent" ${last:+--init "$last/agent"} \
            --reads state --max_steps 250 --discount 0.98 --episodes 20
    fi
    [ -f "$here/true.json" ] || run collect "agent:$here/agent" "$world" --size 128 --json "$here/true.json"
    rows+=$'\n'$round,$(figure dataset_steps data.json),$(figure return true.json),$(figure return agent/scores.json)
    echo "$rows" | tee "$OUTPUT_DIR/rounds.csv"
    policy=agent:$here/agent last=$here
done
