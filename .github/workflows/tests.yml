name: tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

env:
  # The hosted runners have no GPU, and too little disk for several CUDA builds of torch.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  released:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - torch: -r requirements.txt
            python: "3.15"
            targets: lint test test-slow test-models
          - torch: -r requirements.txt
            python: "3.15"
            targets: test-install
          - torch: torch==2.11.0
            python: "3.12"
            targets: test
          - torch: torch==2.8.0
            python: "3.10"
            targets: test
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
        if: contains(matrix.targets, 'test-install')
      - run: sudo apt-get update && sudo apt-get install -y clang-16 qemu-user g++-aarch64-linux-gnu
      - run: make TORCH='${{ matrix.torch }}' ${{ matrix.targets }}

  nightly:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/nightly/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: sudo apt-get update && sudo apt-get install -y qemu-user g++-aarch64-linux-gnu
      - run: make --keep-going TORCH='torch>=2.17.0.dev0' test test-slow
