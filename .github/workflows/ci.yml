name: CI
on: [push, pull_request]
permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  wheel:
    # The oldest runner, since a wheel needs the C library that it was built with.
    runs-on: ubuntu-22.04
    strategy:
      matrix:
        tensorflow: ["2.20", "2.21", "2.22"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make wheel TENSORFLOW=${{ matrix.tensorflow }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-tensorflow-${{ matrix.tensorflow }}
          path: dist/*/*.whl
