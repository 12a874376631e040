name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make test test-slow sanitize

  wheel:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        tensorflow: ["2.20", "2.21", "2.22"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install auditwheel patchelf py-rattler wheel
      - run: python -m tools.release ${{ matrix.tensorflow }}
      - uses: actions/upload-artifact@v4
        with:
          name: tensorflow-${{ matrix.tensorflow }}
          path: dist/

  publish:
    if: github.ref_type == 'tag'
    needs: [test, wheel]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
      # Each job made the same sdist.
      - run: gh release create "$GITHUB_REF_NAME" --draft dist/*/*.whl dist/tensorflow-2.22/*.tar.gz
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
