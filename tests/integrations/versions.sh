#!/usr/bin/env bash
# Runs the Lightning tests on the oldest supported version, on 2.5.0, and on the installed one under
# its other package name. PYTHON must have the project and its test dependencies.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-.venv/bin/python}
versions=${XDG_CACHE_HOME:-$HOME/.cache}/ddpsync-test-lightnings

test_with() {
  echo "== $1 ${2:-as installed}"
  if [[ -n ${2:-} && ! -e $versions/$2/complete ]]; then
    # Old versions import pkg_resources, which later setuptools lack.
    "$python" -m pip install --quiet --no-deps --no-compile --upgrade --target "$versions/$2" \
      "lightning==$2" "pytorch-lightning==$2" "setuptools<81"
    touch "$versions/$2/complete"
  fi
  PYTHONPATH=${2:+$versions/$2} DDPSYNC_LIGHTNING=$1 \
    "$python" -m pytest -q -m "not needs_cuda" tests/integrations/test_lightning*.py
}

test_with pytorch_lightning 2.2.0
test_with lightning.pytorch 2.5.0
test_with pytorch_lightning
