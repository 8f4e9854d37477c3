#!/usr/bin/env bash
# Runs the formatters' checks, the linters and the type checkers on the given files, or on the whole project.
#
# usage: lint.sh [--fix] [FILE|FOLDER...]     --fix lets the formatters rewrite the files first
# shellcheck disable=SC2317 # `check` calls the run_ functions by name
set -euo pipefail

fix=false
if [[ ${1:-} == --fix ]]; then
  fix=true
  shift
fi
root=$(realpath "$(dirname "$0")/..")
chosen=()
for path in "$@"; do
  chosen+=("$(realpath --canonicalize-existing --relative-to "$root" "$path")")
done
cd "$root"

scripts/lib/lint/install.sh
export PATH=$root/.deps/tools/bin:$root/.deps/python/bin:$PATH

c=() c_sources=() lua=() typed_lua=() python=() typed_python=() shell=()
while IFS= read -r -d '' file; do
  [[ -f $file ]] || continue
  case $file in
  *.c) c+=("$file") c_sources+=("$file") ;;
  *.h | *.cuh | *.cu) c+=("$file") ;;
  lua/*.lua | scripts/*.lua | examples/*.lua) lua+=("$file") typed_lua+=("$file") ;;
  *.lua) lua+=("$file") ;;
  runtime/python/tests/*.py | *.pyi) python+=("$file") ;;
  *.py) python+=("$file") typed_python+=("$file") ;;
  *.sh | .ci/run) shell+=("$file") ;;
  esac
done < <(git ls-files -z --cached --others --exclude-standard -- "${chosen[@]}")
wait $!

run_clang_format() {
  if $fix; then clang-format -i "$@"; else clang-format --dry-run --Werror "$@"; fi
}

run_clang_tidy() {
  local include='import sysconfig; print(sysconfig.get_path("include"))'
  printf '%s\0' "$@" |
    xargs -0 -n 1 -P "$(nproc)" clang-tidy --quiet "--extra-arg=-isystem$(python3 -c "$include")" 2>&1 |
    sed '/^[0-9]* warnings\? generated\.$/d'
}

run_stylua() {
  lua5.4 scripts/lib/lint/stylua.lua "$($fix && echo --fix || echo --check)" "$@"
}

run_luacheck() {
  luacheck --quiet --no-color --formatter plain --codes "$@"
}

# Types cross files, so this checks every folder that .luarc.json does not ignore, whichever files were chosen.
run_lua_language_server() {
  local scratch status=0
  scratch=$(mktemp -d)
  lua-language-server --check . --checklevel Warning --logpath "$scratch" --metapath "$scratch/meta" \
    >"$scratch/output" || status=$?
  if ((status != 0)) || ! grep -q 'no problems found' "$scratch/output"; then
    tr '\r' '\n' <"$scratch/output" | sed -E 's/\x1b\[[0-9;]*m//g; /^([>=]+ .*|Initializing.*| *)$/d'
    status=1
  fi
  rm -r "$scratch"
  return "$status"
}

run_ruff() {
  if $fix; then ruff format --quiet "$@"; else ruff format --quiet --diff "$@"; fi && ruff check --quiet "$@"
}

run_mypy() {
  PYTHONPATH=.deps/python python3 -m mypy --no-error-summary "$@"
}

run_shellcheck() {
  shellcheck --external-sources "$@"
}

failed=0
check() {
  local name=$1
  shift
  (($# > 0)) || return 0
  if "run_${name//-/_}" "$@"; then
    echo "ok   $name"
  else
    echo "FAIL $name"
    failed=1
  fi
}

check clang-format "${c[@]}"
check stylua "${lua[@]}"
check luacheck "${lua[@]}"
check lua-language-server "${typed_lua[@]}"
check ruff "${python[@]}"
check mypy "${typed_python[@]}"
check shellcheck "${shell[@]}"
check clang-tidy "${c_sources[@]}"
exit $failed
