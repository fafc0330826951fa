# Sourced by the other scripts. Makes .venv, installs the extras named in $1, and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
export PATH="$PWD/.venv/bin:$PATH"
if ! cmp -s pyproject.toml ".venv/installed-$1"; then
  echo "Installing fastgd[$1] into .venv ..." >&2
  python -m pip install --quiet --editable ".[$1]"
  cp pyproject.toml ".venv/installed-$1"
fi
