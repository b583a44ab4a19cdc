name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the version, and that the changelog has it
        run: |
          version=${GITHUB_REF_NAME#v}
          grep --line-regexp --fixed-strings "__version__ = \"$version\"" baracuda_torch/__init__.py
          grep --line-regexp --fixed-strings "## $version" CHANGELOG.md
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Make room for several builds of PyTorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build the wheel and the sdist
        run: scripts/release
      - name: Try the wheel with no compiler, under the oldest and the newest PyTorch
        run: |
          PYTORCH=torch==2.11.0 scripts/check-install release
          scripts/check-install release
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error

  attach:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist/
      - name: Attach both to the tag's release, with its part of the changelog
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          awk -v title="## ${GITHUB_REF_NAME#v}" '/^## / { on = $0 == title; next } on' CHANGELOG.md >notes.md
          gh release view "$GITHUB_REF_NAME" ||
            gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file notes.md
          gh release upload "$GITHUB_REF_NAME" dist/* --clobber
