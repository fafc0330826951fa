#!/usr/bin/env bash
# Installs JAX 0.4.31, which has no build for Python 3.15, and prints its interpreter's path.
# Usage: export FASTGD_OLD_JAX_PYTHON=$(scripts/setup_old_jax.sh python3.12)
set -euo pipefail
environment="$(cd "$(dirname "$0")/.." && pwd)/.venv-old-jax"
"${1:?pass a Python 3.12 interpreter}" -m venv "$environment"
"$environment/bin/python" -m pip install --quiet \
  jax==0.4.31 jaxlib==0.4.31 optax==0.2.3 chex==0.1.90 numpy==2.0.2 scipy==1.14.1 >&2
echo "$environment/bin/python"
