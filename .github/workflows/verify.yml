# The long tests, against the newest release of each library.
name: verify

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-latest
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        backend: [jax, torch]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.13
            3.14
      # Two environments with torch and its CUDA libraries exceed the runner's free disk space.
      - run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: make verify-${{ matrix.backend }}
