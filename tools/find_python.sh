#!/bin/sh
# Prints a Python that ONNX Runtime has a build for. Given one, it only checks that one.
pinned_version=$(cat "$(dirname "$0")/../.python-version")

exit_if_supported() {
  "$1" -c "import sys
assert (3, 12) <= sys.version_info[:2] <= tuple(map(int, '$pinned_version'.split('.')))
print(sys.executable)" 2>/dev/null && exit
}

if [ $# -gt 0 ]; then
  exit_if_supported "$1"
  echo "$1 is not Python 3.12 to $pinned_version; run 'make clean', then try again." >&2
  exit 1
fi
exit_if_supported "python$pinned_version"
exit_if_supported python3
if command -v uv >/dev/null; then
  uv python find --system "$pinned_version" >/dev/null 2>&1 || uv python install "$pinned_version" >&2
  exit_if_supported "$(uv python find --system "$pinned_version")"
fi
echo "This needs Python $pinned_version, the newest that ONNX Runtime has a build for: install it, or run 'pip install uv' and make will fetch it." >&2
exit 1
