# torchkiln's own lint, types and tests. The other files here come from src/torchkiln/cli/workflow_templates/.
name: tests

on:
  pull_request:
  push:
    branches: [main]

permissions: {}

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  lint:
    name: Lint and types
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: scripts/run lint
      - run: scripts/run typecheck

  tests:
    name: Tests
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/torchkiln # zizmor: ignore[self-repository] actionlint refuses $/
        with:
          builds: true
      # As root, for the engines that the tests start. They include actionlint and zizmor on these files.
      - name: Run the tests on a sandbox engine
        run: |
          sudo bash -e <<'END'
          eval "$(scripts/sandbox up </dev/null)"
          scripts/run tests </dev/null
          END
