# Copy to .github/workflows/ in a repository that holds gpucts, and edit the matrix. See docs/ci.md.
name: gpucts nightly

on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:

permissions:
  contents: read
  actions: read # last night's reports
  checks: write # the JUnit results

concurrency: gpucts-nightly

env:
  SEED: ${{ github.run_id }} # one for all shards, new each night, and kept by a re-run
  SHARDS: 2 # as many as `shard` lists
  REQUIRED: vmm allocator ipc segment_reduce igamma toolchain

jobs:
  last-night:
    runs-on: ubuntu-latest
    outputs:
      run: ${{ steps.find.outputs.run }}
    steps:
      - name: Find the latest night that left reports, red or green
        id: find
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          runs=$(gh run list --workflow "$GITHUB_WORKFLOW" --branch "$GITHUB_REF_NAME" \
            --status completed --json databaseId --jq '.[].databaseId')
          for run in $runs; do
            kept=$(gh api "repos/$GH_REPO/actions/runs/$run/artifacts?name=gpucts-nightly" \
              --jq '.artifacts[] | select(.expired | not) | .id')
            if [ -n "$kept" ]; then
              echo "run=$run" >> "$GITHUB_OUTPUT"
              break
            fi
          done

  test:
    needs: last-night
    if: ${{ !cancelled() }}
    strategy:
      fail-fast: false
      matrix:
        machine: # `label` is both the runners' label and the name in the reports
          - { label: h100, device: cuda }
          - { label: mi300, device: rocm }
        shard: [1, 2]
    runs-on: [self-hosted, linux, "${{ matrix.machine.label }}"]
    timeout-minutes: 180
    env:
      LABEL: ${{ matrix.machine.label }}
      DEVICE: ${{ matrix.machine.device }}
      SHARD: ${{ matrix.shard }}
    steps:
      - uses: actions/checkout@v5
      - name: Install beside the torch that python3 imports
        id: install
        run: make install
      - name: Fetch last night's reports
        if: ${{ needs.last-night.outputs.run }}
        uses: actions/download-artifact@v5
        with:
          name: gpucts-nightly
          path: last-night
          run-id: ${{ needs.last-night.outputs.run }}
          github-token: ${{ github.token }}
      - name: Replay last night's failures
        id: replay
        if: ${{ matrix.shard == 1 }}
        run: |
          set -- last-night/failures/"$LABEL-$DEVICE"*
          [ ! -d "$1" ] || .venv/bin/gpucts replay "$@" || [ $? = 5 ]
      - name: Run
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: |
          set --
          for name in $REQUIRED; do set -- "$@" --require="$name"; done
          .venv/bin/gpucts run --profile=nightly --seed="$SEED" --device="$DEVICE" --label="$LABEL" \
            --shard="$SHARD/$SHARDS" -n 4 "$@"
      - name: Keep the reproducers for tomorrow while one still fails
        if: ${{ !cancelled() && steps.replay.outcome == 'failure' }}
        run: |
          mkdir -p reports/failures
          cp -a --update last-night/failures/"$LABEL-$DEVICE"* reports/failures/
      - name: Keep reports and reproducers
        if: ${{ always() }}
        uses: actions/upload-artifact@v4
        with:
          name: shard-${{ matrix.machine.label }}-${{ matrix.shard }}
          path: reports
          overwrite: true

  report:
    needs: [last-night, test]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - name: Install, without torch
        run: python3 -m venv .venv && .venv/bin/pip install .
      - uses: actions/download-artifact@v5
        with:
          pattern: shard-*
          path: shards
      - name: Merge
        run: .venv/bin/gpucts merge shards/* -o tonight
      - name: Fetch last night's reports
        if: ${{ !cancelled() && needs.last-night.outputs.run }}
        uses: actions/download-artifact@v5
        with:
          name: gpucts-nightly
          path: last-night
          run-id: ${{ needs.last-night.outputs.run }}
          github-token: ${{ github.token }}
      - name: Compare with last night
        if: ${{ !cancelled() && hashFiles('tonight/run-*.json') }}
        run: |
          if [ -d last-night ]; then
            .venv/bin/gpucts html last-night tonight -o tonight/report.html
            .venv/bin/gpucts compare last-night tonight --markdown="$GITHUB_STEP_SUMMARY"
          else
            .venv/bin/gpucts html tonight -o tonight/report.html
            echo "There is no earlier night to compare with." | tee "$GITHUB_STEP_SUMMARY"
          fi
      - name: Keep the night, which is tomorrow's baseline
        if: ${{ !cancelled() && hashFiles('tonight/run-*.json') }}
        uses: actions/upload-artifact@v4
        with:
          name: gpucts-nightly
          path: tonight
          retention-days: 30
          overwrite: true
      - name: Publish JUnit, from the shards if they could not be merged
        if: ${{ !cancelled() }}
        uses: mikepenz/action-junit-report@v5
        with:
          report_paths: ${{ hashFiles('tonight/run-*.json') && 'tonight' || 'shards/**' }}/junit-*.xml
          require_tests: true
