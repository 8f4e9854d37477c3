#!/usr/bin/env bash
# Prints ROCKSPEC with URL as its source.
#
# usage: rockspec.sh ROCKSPEC URL
set -euo pipefail

while IFS= read -r line; do
  [[ $line != 'source = '* ]] || line="source = { url = [==[$2]==] }"
  printf '%s\n' "$line"
done <"$1"
