#!/usr/bin/env bash
#SBATCH --job-name=flatworld
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# From the checkout: DATA_ROOT=/my/dataset sbatch docs/train.sbatch [stage] [flags]
# Five minutes before the limit, Slurm signals each node's run.sh. The trainers save, and it exits with 138.
export PRESET=${PRESET:-full}
srun bash run.sh "$@"
status=$?
if [ "$status" = 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
