name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  native:
    strategy:
      matrix:
        # The oldest system, so that the binary asks for an old C library.
        include:
          - { arch: x86_64, runner: ubuntu-22.04 }
          - { arch: aarch64, runner: ubuntu-22.04-arm }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - name: Install the tools
        run: |
          rustup default 1.95
          pip install maturin
      - name: Build the binary and the wheel
        run: |
          maturin build --locked --release --out dist
          cargo build --locked --release
          tar --create --gzip --file "dist/shardmux-$(uname -m)-linux.tar.gz" LICENSE --directory target/release shardmux
      - name: Run the demo from the wheel
        run: |
          pip install --no-index dist/*.whl
          cd "$RUNNER_TEMP" && shardmux demo
      - name: Build the image, and run the demo in it
        run: |
          docker build --file examples/kubernetes/Dockerfile --tag shardmux .
          docker run --rm shardmux demo
          docker save shardmux | gzip >"dist/shardmux-$(uname -m)-image.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: dist

  jar:
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-java@v4
        with:
          distribution: temurin
          java-version: "17"
      - run: java/build.sh
      - uses: actions/upload-artifact@v4
        with:
          name: jar
          path: target/java/shardmux-kcl.jar
