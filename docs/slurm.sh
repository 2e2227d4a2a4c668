#!/usr/bin/env bash
# FTBI-13B on two nodes of four GPUs: sbatch docs/slurm.sh, from the checkout.
# A preempted job is requeued, and resumes from its checkpoint.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=6
#SBATCH --time=48:00:00
#SBATCH --requeue

# The run directory must be on a shared file system. With a shared cache, each image is detected once.
export DETINFUSE_CACHE="$PWD/data/cache"

srun --kill-on-bad-exit .venv/bin/python run.py fit --config ftbi_13b.yaml --out runs/ftbi_13b \
    --trainer.num_nodes "$SLURM_NNODES" --trainer.devices 4 --trainer.strategy fsdp
