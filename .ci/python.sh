#!/usr/bin/env bash
# Installs the Python package from its wheel and from a git URL, each into a new environment outside the checkout,
# and tries it as a user would. Its tests run on the wheel. scripts/lint.sh has ruff and mypy for its sources.
#
# usage: python.sh BUILD_FOLDER     (one that holds the test double)
# shellcheck disable=SC2317 # `check` calls the functions by name
set -uo pipefail
cd "$(dirname "$0")/.." || exit
# shellcheck source=scripts/lib/packages.sh
source scripts/lib/packages.sh
# shellcheck source=.ci/checks.sh
source .ci/checks.sh
need_packages git

# conda-forge has a PyTorch without CUDA, which is a third of the size. Its Python is not the one that builds the wheel.
readonly CONDA_PACKAGES=(python=3.13 'pytorch=2.14.1=cpu*' pytest pip) PIP_PACKAGES=(transformers==5.17.0)
checkout=$PWD build=$1 cache=${FIRT_CACHE_DIR:-$work/cache} packages=$PWD/.deps/python-tests
unset "${!FIRT_@}" LD_LIBRARY_PATH MAKEFLAGS PYTHONPATH VIRTUAL_ENV

# usage: install NAME ARGUMENT...     Both environments share one copy of the test packages.
install() {
  "$packages/bin/python" -m venv --without-pip --system-site-packages "$work/$1"
  "$work/$1/bin/python" -m pip install --quiet --no-compile "${@:2}"
}

# usage: runs_the_readme NAME
runs_the_readme() {
  export PATH=$work/$1/bin:$PATH FIRT_DEVICE=cpu
  cp -r examples "$work/$1"
  # shellcheck disable=SC2016 # the backticks are Markdown's
  sed -n '/^```python/,/^```/{/^```/!p}' README.md >"$work/$1/readme.py"
  cd "$work/$1"
  says "[2, 32, 128]" python readme.py
  says "match the CPU reference" firt examples/attention.lua
}

the_test_packages_are_there() {
  local record="${CONDA_PACKAGES[*]} ${PIP_PACKAGES[*]}"
  [[ $(cat "$packages/.installed") != "$record" ]] || return 0
  rm -rf "$packages"
  micromamba create --yes --quiet --prefix "$packages" --channel conda-forge "${CONDA_PACKAGES[@]}"
  "$packages/bin/python" -m pip install --quiet --no-compile "${PIP_PACKAGES[@]}"
  echo "$record" >"$packages/.installed"
}

the_wheel_is_under_8_MiB_and_installs() {
  rm -f "$build"/*.whl
  make --jobs "$(nproc)" B="$build" CPPFLAGS=-Werror wheel
  (($(stat --format %s "$build"/*.whl) < 8 << 20))
  is_silent grep torch <(readelf --dynamic "$build"/python/firt/*.so)
  install wheel "$build"/*.whl
}

the_wheel_runs_the_readme() {
  runs_the_readme wheel
}

the_wheel_compiles_with_its_dependencies() {
  export PATH=$work/wheel/bin:$PATH
  cd "$work"
  echo 'fi.kernel([[#include <cub/block/block_scan.cuh>
      __global__ void k() {}]], "k")
    local q = fi.empty({ 1, 1, 64 }, "f16")
    fi.attention(q, q, q)
    print("compiled", fi.jit_counts().compiled)' >compile.lua
  [[ $(firt --info | grep -cE "^(NVRTC|CCCL|headers) .*$work/wheel/") == 3 ]]
  on_double says $'compiled\t2' firt compile.lua
  says "libnvrtc.so.13" python -c 'import firt
firt.kernel("#include <cuda/std/cstdint>\n__global__ void k() {}", "k", device="cpu", defines={"NEW": firt.now()})
print(*(line for line in open("/proc/self/maps") if "/wheel/lib/" in line))'
}

the_stub_is_well_typed() {
  scripts/lib/lint/install.sh
  cd "$work"
  echo 'import firt
plan: firt.Plan = firt.plan(None, None, None, causal=True, kv_lens=[1])
firt.attention(None, None, None, casual=True)  # type: ignore[call-arg]' >typed.py
  MYPYPATH=$checkout/$build/python PYTHONPATH=$checkout/.deps/python \
    python3 -m mypy --config-file "$checkout/pyproject.toml" typed.py
}

# The clone takes this checkout's headers, since .ci/install.sh has tried fetching them.
a_git_url_installs_and_runs_the_readme() {
  make archive B="$work"
  tar -xf "$work"/fi-*.tar.gz -C "$work"
  (
    cd "$work"/fi-*/
    ln -s "$(realpath "$checkout/.deps")" .deps
    git init --quiet
    git add .
    git -c user.name=CI -c user.email= commit --quiet --message "The sources"
    CFLAGS=-O0 install git --no-deps "git+file://$PWD"
  )
  runs_the_readme git
}

run_tests() {
  local last status=0
  (cd "$work" && FIRT_CACHE_DIR=$cache wheel/bin/python -m pytest --quiet "$checkout/runtime/python/tests") |
    tee "$work/log" || status=$?
  last=$(tail -n 1 "$work/log")
  [[ ! $last =~ ([0-9]+)\ passed ]] || ((passed += BASH_REMATCH[1]))
  [[ ! $last =~ ([0-9]+)\ skipped ]] || ((skipped += BASH_REMATCH[1]))
  if [[ $last =~ ([0-9]+)\ failed ]]; then ((failed += BASH_REMATCH[1])); elif ((status != 0)); then ((failed += 1)); fi
}

check the_test_packages_are_there
check the_wheel_is_under_8_MiB_and_installs
check the_wheel_runs_the_readme
check the_wheel_compiles_with_its_dependencies
check the_stub_is_well_typed
check a_git_url_installs_and_runs_the_readme
run_tests
finish
