# For a tag such as v0.1.0, builds the bundle, the wheel, the image and the chart, and attaches them to a draft release.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel-and-chart:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Check the tag, and build the wheel and the chart
        run: make packages TAG="$GITHUB_REF_NAME"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-and-chart
          path: dist/

  bundle-and-image:
    needs: wheel-and-chart
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/setup-go@v5
        with:
          go-version: "1.26"
          cache: false
      - name: Build the bundle
        run: make bundle
      - name: Build the image
        shell: bash
        run: |
          name=etcd-snapshot-coordinator
          version=${GITHUB_REF_NAME#v}
          docker build --file docker/coordinator.Dockerfile --tag "$name:$version" .
          docker run --rm "$name:$version" --version
          docker save "$name:$version" | gzip > "dist/$name-$version-image-$(uname -m).tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist/

  release:
    needs: bundle-and-image
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Draft the release
        working-directory: dist
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum -- *.gz *.tgz *.whl > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes ./*
