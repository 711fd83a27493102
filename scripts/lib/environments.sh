# shellcheck shell=bash
# Real Python and conda environments, created once under $ENVIRONMENTS. They take several gigabytes.

readonly environments=${ENVIRONMENTS:-${deps:?}/environments}
readonly uv=$environments/uv/bin/uv
export UV_CACHE_DIR=${UV_CACHE_DIR:-$environments/cache} UV_NATIVE_TLS=1

# create_conda_environment NAME PACKAGE...
create_conda_environment() {
  local prefix=$environments/$1
  [[ ! -e $prefix/complete ]] || return 0
  echo "installing ${*:2}" >&2
  install_micromamba
  micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "${@:2}" >&2
  touch "$prefix/complete"
}

# create_pip_environment NAME PYTHON_VERSION REQUIREMENT...: uv hard-links files from its cache, so copies share storage.
create_pip_environment() {
  local prefix=$environments/$1
  [[ ! -e $prefix/complete ]] || return 0
  [[ -x $uv ]] || install_wheels "$environments/uv" uv
  create_conda_environment "python$2" "python=$2"
  echo "installing ${*:3}" >&2
  rm -rf "$prefix"
  "$uv" venv --quiet --python "$environments/python$2/bin/python" "$prefix"
  "$uv" pip install --quiet --python "$prefix/bin/python" pip "${@:3}"
  touch "$prefix/complete"
}

create_torch_environment() { create_pip_environment torch 3.11 torch torchvision; }
create_vllm_environment() {
  create_pip_environment vllm 3.11 vllm bitsandbytes xgboost onnxruntime-gpu numba pyarrow ray torchao mpi4py mpich
}
create_mpich_5_environment() { create_conda_environment conda-mpich python=3.12 mpich=5 mpi4py scipy h5py; }
create_open_mpi_5_environment() { create_conda_environment openmpi5 python=3.12 openmpi=5 mpi4py numpy; }
