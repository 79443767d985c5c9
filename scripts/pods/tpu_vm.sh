#!/usr/bin/env bash
# Installs this checkout on every host of a Cloud TPU slice, and starts one run across them.
#
#   scripts/pods/tpu_vm.sh TPU_NAME ZONE ppo --model M --data D --reward R --out gs://bucket/run --mesh fsdp=16,tensor=4
#
# The hosts need Python 3.11 or later (name it in TPU_PYTHON), and each must be able to read the model and the data.
# After a preemption, create the slice again and repeat the command.
set -euo pipefail
(($# > 2)) || { echo "usage: $0 TPU_NAME ZONE COMMAND [FLAGS]" >&2; exit 2; }
name=$1 zone=$2
shift 2

wheels=$(mktemp -d)
trap 'rm -rf "$wheels"' EXIT
python3 -m pip wheel -q --no-deps -w "$wheels" "$(dirname "$0")/../.."
wheel=$(basename "$wheels"/rlhfjax-*.whl)

on_all() { gcloud compute tpus tpu-vm "$@" --zone="$zone" --worker=all; }
on_all scp "$wheels/$wheel" "$name:"
# pip would keep an earlier build of the same version.
on_all ssh "$name" --command="$(printf %q "${TPU_PYTHON:-python3}") -m venv rlhfjax-venv &&
  rlhfjax-venv/bin/pip install -q './${wheel}[tpu,gcs]' &&
  rlhfjax-venv/bin/pip install -q --force-reinstall --no-deps './$wheel'"
# Detached, so that the run outlives this connection.
on_all ssh "$name" --command="setsid --fork rlhfjax-venv/bin/rlhfjax $(printf '%q ' "$@")--distributed \
  >>rlhfjax.log 2>&1 </dev/null"
ssh="gcloud compute tpus tpu-vm ssh $name --zone=$zone --worker=all"
echo "Follow it:       $ssh --command='tail -F rlhfjax.log'"
echo "Save and stop:   $ssh --command='pkill -x rlhfjax'"
