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
  # Device "metal" is Apple's own here, on a virtual GPU and under the validation layer, so no time
  # measured here is a Mac's. Tests that need the stand-in or Linux's tools are not collected.
  macos:
    runs-on: macos-15
    timeout-minutes: 90
    env:
      # With no device named, a GPU that failed to open would leave the CPU to pass in its place.
      METALRT_DEVICE: metal
      MTL_DEBUG_LAYER: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - id: install
        run: python -m pip install .
      - name: Every shader, and a tiny model
        run: metalrt doctor
      # A first run should show every fault that there is, so no failure stops a later step.
      - name: A whole model, with no extras
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        timeout-minutes: 20
        run: metalrt bench --prefill 128 --decode 32 --json >bench.json
      - name: The suite
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: scripts/test setup suite
      - name: Lint, and every benchmark once
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: scripts/test lint benchmarks
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: bench
          path: bench.json
