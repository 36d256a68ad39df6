# Shared by the scripts, which source it. It moves to the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

cache="${XDG_CACHE_HOME:-$HOME/.cache}/kiln"
venv="$cache/venv"
# Each CUDA compiler process can take 2 GiB.
export CMAKE_BUILD_PARALLEL_LEVEL="${CMAKE_BUILD_PARALLEL_LEVEL:-$(($(nproc) < 16 ? $(nproc) : 16))}"
# The pinned CMake comes first. A toolkit that scripts/setup has fetched comes after the machine's own.
PATH="$cache/cmake/cmake/data/bin:$PATH:/usr/local/cuda/bin:$cache/cuda-13/bin:$cache/cuda-12/bin"

# With huge pages, compilers spend less time on page faults and TLB misses.
compiler_tunables=glibc.malloc.hugetlb=1

test_packages=(git iproute2 strace time groff-base zsh libgtest-dev libgmock-dev python3 python3-venv)

heading() { printf '\n== %s\n' "$*" >&2; }
has_nvcc() { command -v nvcc >/dev/null; }

# Installs those of the Debian or Ubuntu packages that are missing.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "There is no apt-get here. Make sure that you have the equivalents of: $*" >&2
    return
  fi
  local missing=() sudo=() package
  for package in "$@"; do
    [[ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  heading "Installing ${missing[*]}"
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    "${missing[@]}" >/dev/null
}

# Runs pip in kiln's own Python environment, which it makes if need be.
venv_pip() {
  if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    install_packages python3 python3-venv
    python3 -m venv --clear "$venv"
  fi
  "$venv/bin/python" -m pip --quiet --disable-pip-version-check "$@"
}

# The build folder of a CMake preset.
folder_of() { [[ $1 == default || $1 == test ]] && echo build || echo "build-$1"; }

# Configures and builds a CMake preset. Further arguments go to the configure step.
build() {
  local preset="$1"
  hash -r # scripts/setup may have fetched CMake since it was last looked up.
  heading "Building the $preset preset"
  cmake --preset "$@" | { grep '^-- kiln:' || true; }
  GLIBC_TUNABLES="$compiler_tunables" cmake --build "$(folder_of "$preset")"
}
