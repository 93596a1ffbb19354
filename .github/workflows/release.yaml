# Publishes the image and the chart for a tag such as v0.1.0. The repository needs the variable REGISTRY, which is a
# host and a path, and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read

jobs:
  publish:
    runs-on: ubuntu-latest
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the version
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -qxF "version = \"$version\"" Cargo.toml
          grep -qxF "version: $version" deploy/Chart.yaml
          grep -qxF "appVersion: $version" deploy/Chart.yaml
          echo "VERSION=$version" >>"$GITHUB_ENV"
      - name: Log in
        env:
          USER_NAME: ${{ secrets.REGISTRY_USER }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$USER_NAME" --password-stdin <<<"$PASSWORD"
          helm registry login "${REGISTRY%%/*}" --username "$USER_NAME" --password-stdin <<<"$PASSWORD"
      - name: Publish the image
        run: |
          docker build --tag "$REGISTRY/machinist:$VERSION" .
          docker push "$REGISTRY/machinist:$VERSION"
      - name: Publish the chart
        run: |
          sed -i "s|^  repository: .*|  repository: $REGISTRY/machinist|" deploy/values.yaml
          helm package deploy
          helm push "machinist-$VERSION.tgz" "oci://$REGISTRY/charts"
