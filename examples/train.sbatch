#!/bin/bash
# Usage, from a clone with its environment activated: sbatch examples/train.sbatch --config cifar10/ibp.yaml
#SBATCH --job-name=certlight
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGUSR1, sent 300 seconds before the time limit, makes every task save a checkpoint and exit.
#SBATCH --signal=USR1@300

# A requeued job keeps its job ID, so it resumes from the same run directory.
# The script's arguments come last, so they override these options.
srun python train.py --out "runs/slurm-$SLURM_JOB_ID" \
    --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" "$@"
status=$?

# SLURM requeues a preempted job automatically, but not one that reaches the time limit.
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
