name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # The tests compile the CUDA code, so they need nvcc, though no GPU.
    container:
      image: nvidia/cuda:13.0.0-devel-ubuntu24.04
      options: --security-opt seccomp=unconfined # ThreadSanitizer turns address randomisation off.
    steps:
      - run: apt-get update && apt-get install -y bzip2 git
      - uses: actions/checkout@v6
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
      - uses: astral-sh/setup-uv@v7
      - uses: actions/setup-node@v6
        with:
          node-version: 26
      - run: make demo
      - run: .ci/run
