# Copy this to .github/workflows/check-specs.yml. Set the repository variable PERCEIVE_GRAPH to
# where your team gets the package, such as git+https://HOST/perceive-graph.git@COMMIT.
name: Attention specs

on: [push, pull_request]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "$PERCEIVE_GRAPH"
        env:
          PERCEIVE_GRAPH: ${{ vars.PERCEIVE_GRAPH }}
      - run: perceive-graph check specs --strict --format github
