#!/usr/bin/env bash
# Installs ddpsync in clean environments outside the checkout, in every way that users do, and runs
# the self-test, which includes sync_and_trim, on one rank and on two. `quick` runs the part in CI.
# It needs nvcc on PATH, and no GPU.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
source "$checkout/tests/torches.sh"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir source
(cd "$checkout" && git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$work/source")
export OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo CUDA_VISIBLE_DEVICES=
unset PYTHONPATH

quietly() { "$@" >"$work/log" 2>&1 || { cat "$work/log"; return 1; }; }
expect() { grep -q -- "$1" "$work/log" || { cat "$work/log"; echo "expected: $1"; return 1; }; }

use_torch() { link_torch "$python" "$1"; }

new_environment() {
  echo "== $2 (torch $1)"
  rm -rf environment cache source/build
  python3 -m venv environment
  python=$work/environment/bin/python
  export DDPSYNC_BUILD_DIR=$work/cache
  use_torch "$1"
}

install() { quietly "$python" -m pip install --no-cache-dir "$@"; }

check_on_ranks() {
  local port
  port=$("$python" -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
  quietly "$python" -m torch.distributed.run --nproc-per-node "$1" --master-addr 127.0.0.1 --master-port "$port" -m ddpsync check
}

# The argument is where the extension must have come from: `environment` or `cache`.
check() {
  quietly "$python" -m ddpsync check
  expect "extension: $work/$1/"
  check_on_ranks 2
}

new_environment $USUAL "pip, from the directory"
install ./source
check environment

new_environment $NEWEST "pip, with nvcc"
install ./source
check environment
expect "CUDA kernel: built"

echo "== torch changes to $USUAL, and there is no compiler"
use_torch $USUAL
env -u CXX PATH=/nonexistent "$python" -c 'import ddpsync' >log 2>&1 || true
expect "apt install g++"

echo "== a first build is killed while 4 ranks wait for it"
setsid "$python" -c 'import ddpsync' 2>/dev/null &
builder=$!
until compgen -G 'cache/*.build-*/build.ninja' >/dev/null; do
  kill -0 $builder
  sleep 0.1
done
(sleep 6 && kill -KILL -- -$builder) &
check_on_ranks 4
wait 2>/dev/null
[[ $(grep -c "ddpsync: compiling" log) == 1 && -z $(compgen -G 'cache/*.build-*') ]]
check cache

[[ ${1:-} != quick ]] || exit 0

new_environment $USUAL "pip, from a git URL"
install "git+file://$checkout"
check environment

new_environment $USUAL "pip, from an sdist"
install build
quietly "$python" -m build --outdir "$work/dist" source
install dist/*.tar.gz
check environment

new_environment $USUAL "the newest pip, from a wheel that was built without torch"
install --upgrade pip
install dist/*.whl
check cache

new_environment $USUAL "the newest pip, from the directory"
install --upgrade pip
install ./source
check environment

new_environment $USUAL "uv, from the directory"
# uv does not follow the link to torch and would fetch another, so pip brings the dependencies.
install uv numpy lmdb cmake ninja
quietly "$python" -m uv pip install --no-cache --no-deps --python "$python" ./source
check cache

new_environment $NEWEST "pip, without nvcc"
mkdir tools
for tool in c++ cc as ld ar sh; do ln -s "$(command -v $tool)" tools; done
quietly env -u CUDA_HOME -u CUDA_PATH -u CUDACXX -u CMAKE_CXX_COMPILER_LAUNCHER PATH="$work/tools" "$python" -m pip install --no-cache-dir ./source
check environment
expect "CUDA kernel: not built"

new_environment $OLDEST "pip, on the oldest torch"
install ./source
check environment
echo "All installs work."
