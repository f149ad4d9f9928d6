# Builds and checks the packages for a tag, and keeps them with the run. It publishes nothing.
name: Packages

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  packages:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - run: scripts/test-packages
      - uses: actions/upload-artifact@v5
        with:
          name: packages-${{ runner.arch }}
          path: dist/
          if-no-files-found: error
