# Ollama releases every few days. This runs the real-Ollama tests on its latest release.
# None of these jobs has run yet.
name: Latest Ollama

on:
  schedule:
    - cron: "17 4 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  real:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Unpack the latest release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          mkdir "$RUNNER_TEMP/ollama"
          gh release download --repo ollama/ollama --pattern ollama-linux-amd64.tar.zst --output - |
            tar --extract --zstd --directory "$RUNNER_TEMP/ollama" --exclude 'cuda_*' --exclude 'mlx*'
          "$RUNNER_TEMP/ollama/bin/ollama" --version
      - name: Test
        run: TUNER_TEST_OLLAMA="$RUNNER_TEMP/ollama/bin/ollama" make test-real

  systems:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: windows-latest, archive: ollama-windows-amd64.zip, unpack: unzip -q, program: ollama.exe }
          - { os: macos-latest, archive: ollama-darwin.tgz, unpack: tar -xzf, program: ollama }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Unpack the latest release
        env:
          GH_TOKEN: ${{ github.token }}
        working-directory: ${{ runner.temp }}
        run: |
          gh release download --repo ollama/ollama --pattern ${{ matrix.archive }}
          ${{ matrix.unpack }} ${{ matrix.archive }}
      - name: Install
        run: python -m pip install ".[demo]" pytest distlib
      - name: Test
        env:
          TUNER_TEST_OLLAMA: ${{ runner.temp }}/${{ matrix.program }}
          TUNER_TEST_DRIVE: ${{ runner.temp }}
        run: python -m pytest tests/systems
