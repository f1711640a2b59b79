name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # Device "metal" is Apple's own here, on a virtual GPU. Tests that need the stand-in or Linux's
  # tools are not collected.
  macos:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install .
      - name: Every shader, under Metal's validation layer
        run: metalrt doctor
        env:
          METALRT_DEVICE: metal
          MTL_DEBUG_LAYER: "1"
      - name: The suite
        if: ${{ !cancelled() }}
        run: scripts/test
