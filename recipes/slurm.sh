#!/usr/bin/env bash
# Two machines of 8 GPUs: sbatch recipes/slurm.sh rows.jsonl. Submit it again to resume.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@1200
#SBATCH --requeue

# Each task is a rank, with no launcher between, so Slurm's warning reaches them all: they save and stop.
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=29500 WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE
srun --kill-on-bad-exit bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec "$@"' rank \
    .venv/bin/python recipes/faaf.py --ds zero3.json --config recipes/presets/qwen3-32b.yaml --data "$1"
