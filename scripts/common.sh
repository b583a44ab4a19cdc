# The set-up that the scripts share. Sourcing this file moves to the project's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }

# Creates and activates .venv, with the given extras of pyproject.toml.
enter_environment() {
  local python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
    echo "baracuda_torch: Python 3.10 or newer is needed; set PYTHON to one" >&2
    exit 1
  fi
  "$python" -m build_support.environment "$@"
  # The commands of the packages that .venv inherits lie beside that interpreter.
  PATH=$PWD/.venv/bin:$PATH:$(dirname "$(command -v "$python")")
  export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
}

# Installs packages of conda-forge into the given folder.
conda_environment() {
  micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
}

# Without a GPU the CUDA kernels cannot run, so one architecture is enough to see that they compile.
build_in_place() {
  if ! python -c 'from build_support import driver; raise SystemExit(not driver.capabilities())'; then
    export TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-9.0+PTX}
  fi
  python setup.py --quiet build_ext --inplace
}

# Builds the wheel into the given folder and checks it. It shares its objects with build_in_place.
build_wheel() {
  python -m pip wheel --verbose --no-deps --no-build-isolation --wheel-dir "$1" .
  python scripts/check_wheel.py "$1"/baracuda_torch-*.whl
}
