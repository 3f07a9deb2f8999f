# shellcheck shell=bash
# Sourced by the other scripts. Progress goes to standard error, so a command's output stays clean.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$root/build/release
venv=$root/build/venv
# The UCX that tests also run against, where conda can bring it.
current_ucx=1.22

say() { echo "==> $*" >&2; }
die() { echo "error: $*" >&2; exit 1; }

# Tests spend much of their time waiting, so several run on each core.
# shellcheck disable=SC2034  # The other scripts use it.
test_jobs=$(($(nproc) < 4 ? 3 * $(nproc) : 12))

# timed NAME COMMAND...
timed() {
  local start=$SECONDS
  "${@:2}"
  say "$1 took $((SECONDS - start)) s"
}

# exclusively NAME COMMAND... keeps two scripts that run at once from doing one thing together.
exclusively() {
  mkdir -p "$root/build"
  (
    flock 9
    "${@:2}" 9>&-  # A daemon that it starts must not keep the lock.
  ) 9>"$root/build/$1.lock"
}

# Runs each argument as a command line, all at once. The first prints as it goes, and the others'
# output follows.
concurrently() {
  local line pids=() logs index status=0
  logs=$(mktemp -d)
  (eval "$1") &
  pids+=($!)
  for line in "${@:2}"; do
    (eval "$line") >"$logs/${#pids[@]}" 2>&1 &
    pids+=($!)
  done
  for index in "${!pids[@]}"; do
    wait "${pids[index]}" || status=1
    ((index == 0)) || cat "$logs/$index" >&2
  done
  rm -r "$logs"
  return "$status"
}

# Replaces this script with a command that has a network with only loopback.
exec_isolated() {
  local isolate=(unshare --net --mount)
  ((EUID == 0)) || isolate+=(--map-root-user)
  # shellcheck disable=SC2016  # The inner shell expands them.
  exec "${isolate[@]}" sh -c 'mount -t sysfs none /sys && ip link set lo up && exec "$@"' sh "$@"
}

# Whether an environment made from environment.yml is active.
in_conda_environment() { [[ -x ${CONDA_PREFIX:-/nonexistent}/bin/grpc_cpp_plugin ]]; }

# Installs those of the given Debian packages that are missing.
apt_install() {
  in_conda_environment && return
  if ! command -v apt-get >/dev/null; then
    say "no apt-get here; assuming that the equivalents of these are installed: $*"
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null ||
      die "root is needed to install ${missing[*]}; without it, use environment.yml"
    as_root=(sudo)
  fi
  say "installing ${missing[*]}"
  exclusively apt "${as_root[@]}" apt-get update -qq >&2
  exclusively apt "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

install_build_tools() {
  apt_install g++ cmake ninja-build ccache pkg-config libabsl-dev libgrpc++-dev libprotobuf-dev \
    protobuf-compiler protobuf-compiler-grpc libucx-dev libcli11-dev nlohmann-json3-dev \
    libibverbs-dev liblzma-dev libsqlite3-dev libssl-dev libevent-dev prometheus-cpp-dev \
    libhwy-dev libzstd-dev libgtest-dev libgmock-dev
}

install_guest() {
  apt_install ibverbs-providers iproute2 qemu-system-x86 busybox-static cpio kmod xz-utils
}

configure_and_build() {
  if [[ ! -f $build/build.ninja ]]; then
    (cd "$root" && cmake --preset release -DTENSORFERRY_WERROR="${CI:-OFF}" >&2)
  fi
  cmake --build "$build" --parallel "$(nproc)" --target "$@" >&2
}

# Builds the given targets.
build_targets() {
  install_build_tools
  exclusively release configure_and_build "$@"
}

built_with_cuda() { grep -qs cuda_tests "$build/build.ninja"; }

install_python_tools() {
  cmp -s "$root/requirements-dev.txt" "$venv/requirements-dev.txt" && return
  apt_install python3 python3-dev python3-venv ca-certificates
  say "installing the Python tools into build/venv"
  python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check \
    -r "$root/requirements-dev.txt" >&2
  cp "$root/requirements-dev.txt" "$venv/"
}

# Puts a Python with requirements-dev.txt first on the PATH.
use_python() {
  in_conda_environment && return
  exclusively python install_python_tools
  PATH=$venv/bin:$PATH
}

configure_python_module() {
  use_python
  build_targets ferry_base
  if ! grep -qs "^Python_EXECUTABLE:.*=$(type -P python3)\$" "$build/CMakeCache.txt"; then
    exclusively release cmake "$build" -DTENSORFERRY_PYTHON=ON \
      -DPython_EXECUTABLE="$(type -P python3)" >&2
  fi
}

# Builds the Python package, and lets that Python import the package.
use_python_package() {
  configure_python_module
  build_targets _core tensorferry_command
  export PYTHONPATH=$build/python
}

install_frameworks() {
  local folder=$root/build/frameworks wanted=$root/tests/frameworks/requirements
  cat "$wanted"*.txt | cmp -s - "$folder/requirements.txt" && return
  say "installing vLLM, Ray, torchft and verl into build/frameworks (9 GiB)"
  python3 -m venv "$folder"
  "$folder/bin/pip" install --quiet --disable-pip-version-check uv >&2  # pip takes four times as long.
  local install=("$folder/bin/uv" pip install --quiet --python "$folder/bin/python")
  "${install[@]}" -r "$wanted.txt" >&2
  "${install[@]}" --no-deps -r "$wanted-no-deps.txt" >&2
  cat "$wanted"*.txt >"$folder/requirements.txt"
}

# Prepares tests/frameworks/run. The frameworks find the built package by its wheel's entry points.
use_frameworks() {
  apt_install iproute2
  use_python_package
  exclusively frameworks install_frameworks
  rm -rf "$root/build/frameworks/metadata"
  (cd "$root" && python3 -c 'from scikit_build_core.build import prepare_metadata_for_build_wheel
prepare_metadata_for_build_wheel("build/frameworks/metadata", {"wheel.cmake": "false"})' >/dev/null)
}

find_conda() { type -P micromamba || type -P mamba || type -P conda; }

python_has_stable_abi() { python3 -c 'import sys; sys.exit(sys.version_info < (3, 12))'; }

# With NumPy, so that the bundle's own tests can run on it.
install_abi3_python() {
  local conda
  [[ ! -d $1/lib/python3.12/site-packages/numpy ]] || return 0
  conda=$(find_conda) || die "the wheel needs Python 3.12 or later, or micromamba or conda to get it"
  say "installing Python 3.12 into ${1#"$root/"}"
  rm -rf "$1"
  "$conda" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge \
    python=3.12 numpy >&2
}

# Adds the target _core_abi3 to the build.
configure_abi3_module() {
  local python
  configure_python_module
  python=$(type -P python3)
  if ! python_has_stable_abi; then
    exclusively abi3 install_abi3_python "$root/build/python-3.12"
    python=$root/build/python-3.12/bin/python3
  fi
  if ! grep -qs "^TENSORFERRY_ABI3_PYTHON:.*=$python\$" "$build/CMakeCache.txt" ||
    ! grep -qs _core_abi3 "$build/build.ninja"; then
    exclusively release cmake "$build" -DTENSORFERRY_ABI3_PYTHON="$python" >&2
  fi
}

# Puts the programs that tests need and Debian lacks on the PATH, where conda can bring them.
use_conda_tools() {
  local prefix=$root/build/tools conda
  conda=$(find_conda) || return 0  # Their tests then skip, and say why.
  if [[ ! -x $prefix/bin/grpcurl || ! -x $prefix/bin/kube-apiserver ]]; then
    say "installing grpcurl and Kubernetes into build/tools"
    rm -rf "$prefix"
    "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
      grpcurl etcd kubernetes-{client,server}=1.34 >&2
  fi
  PATH=$PATH:$prefix/bin
}

# Makes the programs that follow load the current UCX from conda-forge. UCX keeps its ABI, so nothing
# is built again.
use_current_ucx() {
  local prefix=$root/build/ucx-$current_ucx conda
  if [[ ! -e $prefix/only-ucx/libcudart.so.13 ]]; then
    conda=$(find_conda) || die "micromamba or conda is needed to get UCX $current_ucx"
    say "installing UCX $current_ucx into build/ucx-$current_ucx"
    rm -rf "$prefix"
    "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
      "ucx=$current_ucx" cuda-cudart cuda-version=13 >&2
    # The prefix's other libraries, such as libstdc++, must not replace the system's.
    mkdir "$prefix/only-ucx"
    ln -s "$prefix"/lib/libuc[mpst].so* "$prefix/lib/ucx" "$prefix"/bin/ucx_* \
      "$prefix"/lib/libcudart.so.* "$prefix/only-ucx/"
  fi
  export LD_LIBRARY_PATH=$prefix/only-ucx${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  export PATH=$prefix/only-ucx:$PATH TENSORFERRY_TEST_UCX=$current_ucx
}
