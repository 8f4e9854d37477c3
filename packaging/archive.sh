#!/usr/bin/env bash
# Packs the sources as FOLDER/NAME.tar.gz: the files that git does not ignore, as they now are. Outside git, as
# in an unpacked archive, it packs all but what a build leaves.
#
# usage: archive.sh NAME FOLDER
set -euo pipefail

name=$1 archive=$2/$1.tar.gz

list_sources() {
  if [[ -e .git ]]; then
    git ls-files -z --cached --others --exclude-standard
  else
    find . \( -path ./.deps -o -path ./build -o -path ./dist -o -path ./fi -o -samefile "${archive%/*}" \
      -o -name __pycache__ \) -prune -o ! -type d -printf '%P\0' | LC_ALL=C sort -z
  fi
}

mkdir -p "$2"
list_sources | tar --create --gzip --file "$archive" --owner 0 --group 0 --numeric-owner --ignore-failed-read \
  --transform "s|^|$name/|S" --null --verbatim-files-from --files-from -
echo "$archive"
