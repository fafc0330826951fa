#!/usr/bin/env bash
# Sets itself up and runs the tests that are not marked slow. Any arguments go to pytest instead.
set -euo pipefail
source "$(dirname "$0")/setup.sh" test
[ $# -gt 0 ] || set -- -m "not slow"
exec python -m pytest --quiet --numprocesses auto --dist loadgroup "$@"
