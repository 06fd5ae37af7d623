name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # on Mondays
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    # On Debian, apt has Chromium, which the test of the HTML report needs.
    container: python:3.11-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - name: Install micromamba, with which .ci/run installs SeaweedFS
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Install the CPU build of torch, which spares several GB of CUDA
        run: |
          python -m venv .venv
          .venv/bin/pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
      - run: .ci/run

  newest:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v4
      - name: Install micromamba, with which .ci/run installs SeaweedFS
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: .ci/run newest
        env:
          # pip prefers the CPU build of the same release of torch, which spares several GB of CUDA.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
