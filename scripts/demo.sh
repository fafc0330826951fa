#!/usr/bin/env bash
# Sets itself up and runs the demo.
set -euo pipefail
source "$(dirname "$0")/setup.sh" sklearn
exec python -m scripts.demo
