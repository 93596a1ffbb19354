name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 75
    container:
      # Debian 12, which the OpenStack rig needs.
      image: rust:1.95-bookworm
      options: --init
    env:
      XDG_CACHE_HOME: /cache
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - uses: actions/cache@v4
        with:
          path: /cache/machinist/ci-target
          key: dependencies-${{ hashFiles('Cargo.lock') }}
          restore-keys: dependencies-
      - run: rustup component add clippy rustfmt
      - run: .ci/run
      # Apart from .ci/run, since its outcome changes without a commit.
      - run: /cache/machinist/linters/bin/cargo-deny check advisories
