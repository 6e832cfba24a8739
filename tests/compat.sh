#!/usr/bin/env bash
# Runs the demo and what `make test` runs in an environment from conda-forge: compat.sh NAME PACKAGE...
set -euo pipefail
cd "$(dirname "$0")/.."
prefix="$PWD/build/compat-$1"
shift
test -x "$prefix/bin/python" || micromamba create -qy --override-channels -c conda-forge -p "$prefix" pip "$@"
torch_version() { "$prefix/bin/python" -c 'import torch; print(torch.__version__)'; }
before=$(torch_version)
"$prefix/bin/python" -m pip install --quiet -e ".[dev,examples,streams,tensorboard,wandb,mlflow,mirror]"
test "$(torch_version)" = "$before" || { echo "installing Tenure replaced torch $before" >&2; exit 1; }
"$prefix/bin/tenure" demo --steps 40 --run-dir "$prefix/demo"
"$prefix/bin/python" -m pytest -q -n 2 --dist loadfile -m "not slow and not slurm"
