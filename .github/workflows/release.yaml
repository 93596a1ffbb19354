# Makes the release for a tag such as v0.1.0, and attaches its files to a GitHub release. If the repository has the
# variable REGISTRY, which is a host and a path, and the secrets REGISTRY_USER and REGISTRY_PASSWORD, it also pushes the
# image and the chart there.
name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      TAG: ${{ github.ref_name }}
    steps:
      - uses: actions/checkout@v4
      - run: .ci/release dist
      - name: Push the image and the chart
        if: vars.REGISTRY != ''
        env:
          USER_NAME: ${{ secrets.REGISTRY_USER }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          buildah login --username "$USER_NAME" --password-stdin "${REGISTRY%%/*}" <<<"$PASSWORD"
          helm registry login "${REGISTRY%%/*}" --username "$USER_NAME" --password-stdin <<<"$PASSWORD"
          buildah push "${REGISTRY%/}/machinist:${TAG#v}"
          helm push "dist/machinist-${TAG#v}.tgz" "oci://${REGISTRY%/}/charts"
      - name: Publish the files
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          awk -v section="## ${TAG#v}" '/^## / { inside = $0 == section; next } inside' CHANGELOG.md >notes.md
          gh release create "$TAG" --verify-tag --title "machinist ${TAG#v}" --notes-file notes.md dist/*
