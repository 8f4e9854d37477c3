# shellcheck shell=bash
# What the scripts that try installs share. Their first argument is a build folder that holds the test double.

double=$(realpath "$1/double/libcuda.so.1") work=$(realpath "$(mktemp -d)")
trap 'rm -rf "$work"' EXIT
passed=0 failed=0 skipped=0

check() {
  local start=$SECONDS status
  (
    set -ex
    "$1"
  ) >"$work/log" 2>&1
  status=$?
  printf '%-4s %-52s %3d s\n' "$( ((status == 0)) && echo ok || echo FAIL)" "${1//_/ }" $((SECONDS - start))
  if ((status == 0)); then ((passed += 1)); else ((failed += 1)) && tail -n 30 "$work/log"; fi
}

# usage: says TEXT COMMAND...
says() {
  local output
  output=$("${@:2}")
  [[ $output == *"$1"* ]]
}

is_silent() {
  local output
  output=$("$@" 2>&1) || true
  [[ -z $output ]]
}

on_double() {
  FIRT_DEVICE=cuda FIRT_DRIVER=$double FIRT_CACHE_DIR=$(mktemp -d -p "$work") "$@"
}

finish() {
  echo "$passed passed, $failed failed, $skipped skipped"
  ((failed == 0))
}
