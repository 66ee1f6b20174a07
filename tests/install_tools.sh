#!/usr/bin/env bash
# Installs what the named test tiers need besides Python packages, if it is missing.
set -euo pipefail
cd "$(dirname "$0")/.."

require_program() {
  command -v "$1" >/dev/null || { echo "The $tier tests need $1, $2." >&2 && exit 1; }
}

for tier in "$@"; do
  case $tier in
  arm)
    if ! command -v aarch64-linux-gnu-g++ >/dev/null || ! command -v qemu-aarch64 >/dev/null; then
      as_root=$( ((EUID == 0)) || echo sudo)
      $as_root apt-get update -qq
      $as_root apt-get install -y -qq g++-aarch64-linux-gnu qemu-user >/dev/null
    fi
    ;;
  tensorrt)
    require_program nvcc "to compile the plugin"
    python tests/tensorrt/fetch.py
    ;;
  web)
    require_program npm "to fetch onnxruntime-web"
    [[ -d .cache/web/node_modules ]] || npm install --silent --prefix .cache/web onnxruntime-web
    ;;
  install)
    require_program micromamba "to fetch other Pythons and ONNX Runtime's headers from conda-forge"
    [[ -d .cache/onnxruntime/include ]] ||
      micromamba create -y -q --no-deps -p "$PWD/.cache/onnxruntime" -c conda-forge \
        "onnxruntime-cpp=1.16.3=*cpu"
    ;;
  esac
done
