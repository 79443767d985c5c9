#!/usr/bin/env bash
# One run across a Slurm job, with a process for each GPU. rlhfjax must be on the PATH, and --out on shared storage.
#
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 scripts/pods/slurm.sh ppo --model M ... --out runs/ppo
#
# Five minutes before the time limit the run is told to save and stop. Submit the same command again to resume.
#SBATCH --job-name=rlhfjax
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
(($#)) || { echo "usage: sbatch [OPTIONS] $0 COMMAND [FLAGS]" >&2; exit 2; }
exec srun --kill-on-bad-exit=1 rlhfjax "$@" --distributed
