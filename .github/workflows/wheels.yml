# Builds and tests the wheels of a release, and attaches them to the run.
name: Wheels

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    name: Python ${{ matrix.python }} on ${{ matrix.machine.arch }}
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
        machine:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.machine.runner }}
    # The oldest system that torch's own wheels run on.
    container: quay.io/pypa/manylinux_2_28_${{ matrix.machine.arch }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - name: Build and test the wheel
        run: |
          python${{ matrix.python }} -m venv .venv
          make test-wheel
      - name: Check that the tag is the wheel's version
        run: ls dist/schuss-"${GITHUB_REF_NAME#v}"-*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: schuss-${{ matrix.python }}-${{ matrix.machine.arch }}
          path: dist
          if-no-files-found: error
