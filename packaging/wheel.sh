#!/usr/bin/env bash
# usage: wheel.sh OUTPUT_FOLDER
# Builds a wheel that carries every library it needs beyond glibc and libstdc++, with their licences. The PATH must have
# the programs of requirements/wheel.txt.
set -euo pipefail
output=$(readlink -m "$1")
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# At the depth of build/ and with its names for the compilers, so that ccache has its objects.
CC=${CC:-cc} CXX=${CXX:-c++} SKBUILD_BUILD_DIR=build-wheel \
  pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$work/bare" .
auditwheel repair --strip --wheel-dir "$work/repaired" "$work"/bare/*.whl 2>"$work/log" || { cat "$work/log" >&2 && exit 1; }
wheel unpack --dest "$work/open" "$work"/repaired/*.whl >/dev/null
root=$(echo "$work"/open/*)
licenses=$(echo "$root"/*.dist-info)/licenses

# Code from the headers of these is in the binaries.
packages=(libflatbuffers-dev libcli11-dev nlohmann-json3-dev libprotozero-dev)
for library in "$root"/steptape.libs/*; do
  name=$(basename "$library" | sed -E 's/-[0-9a-f]{8}\.so/.so/') # auditwheel adds a hash.
  packages+=("$(dpkg-query --search "*/$name" | head -n 1 | cut -d: -f1)")
done
for package in "${packages[@]}"; do
  cp "/usr/share/doc/$package/copyright" "$licenses/$package.txt"
done
# Those files only refer to the texts that Debian has in common.
grep -ohE 'common-licenses/[A-Za-z0-9.-]*[A-Za-z0-9]' "$licenses"/*.txt | sort -u | while read -r text; do
  cp "/usr/share/$text" "$licenses/"
done
cp build-wheel/tools/viewer/web/licenses.txt "$licenses/viewer.txt"
python -c 'import importlib.metadata as m; print(m.distribution("nanobind").read_text("licenses/LICENSE"))' >"$licenses/nanobind.txt"

mkdir -p "$output"
wheel pack --dest-dir "$output" "$root"
