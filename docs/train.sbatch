#!/usr/bin/env bash
#SBATCH --job-name=flatworld
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# From the checkout: DATA_ROOT=/my/dataset sbatch docs/train.sbatch [stage] [flags]
# Five minutes before the limit, Slurm signals this script, which asks the trainers to save. A job that reaches its limit
# is not requeued, so they get SAVE_SECONDS for that, and then it is requeued whatever they are doing.
export PRESET=${PRESET:-full}
deadline=''
trap 'deadline=$((SECONDS + ${SAVE_SECONDS:-270})); scancel --signal=USR1 "$SLURM_JOB_ID"' USR1

# From Slurm 22.05 to 23.11, srun does not inherit the job's cores.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash run.sh "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do
    if [ -n "$deadline" ] && [ "$SECONDS" -ge "$deadline" ]; then
        exec scontrol requeue "$SLURM_JOB_ID"
    fi
    sleep 1
done
wait "$step"
status=$?
if [ "$status" = 138 ]; then # stopped by USR1, and saved
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
