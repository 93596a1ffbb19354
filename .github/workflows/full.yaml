name: Full tests
on:
  schedule:
    - cron: "0 2 * * 1"
  workflow_dispatch:
permissions:
  contents: read

jobs:
  full:
    strategy:
      fail-fast: false
      matrix:
        part: [openstack, node, crashes, storms]
    runs-on: ubuntu-latest
    timeout-minutes: 120
    container:
      # Debian 12. Building the image and the node's disk needs to mount.
      image: rust:1.95-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: .ci/full ${{ matrix.part }}
