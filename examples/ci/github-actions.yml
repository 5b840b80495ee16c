# Copy to .github/workflows/ in your repository, add gpucts.toml, and edit the matrix. See docs/ci.md.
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
  GPUCTS: ./gpucts-0.1.0-py3-none-any.whl # what pip installs: a wheel in your repository, or its URL
  SEED: ${{ github.run_id }} # one for all shards, new each night, and kept by a re-run
  SHARDS: 2 # as many as `shard` lists
  DURATION: 160m # the job's timeout, less the time to install, replay and upload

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
          - label: h100
            device: cuda
            config: gpucts.toml
            image: registry.example.com/torch:cuda
            cards: --gpus=all
          - label: mi300
            device: rocm
            config: gpucts.toml
            image: registry.example.com/torch:rocm
            cards: --device=/dev/kfd --device=/dev/dri
        shard: [1, 2]
    runs-on: [self-hosted, linux, "${{ matrix.machine.label }}"]
    container:
      image: ${{ matrix.machine.image }}
      # torch shares expandable segments through pidfd_getfd, which needs this capability.
      options: --cap-add=SYS_PTRACE ${{ matrix.machine.cards }}
    timeout-minutes: 180
    env:
      LABEL: ${{ matrix.machine.label }}
      DEVICE: ${{ matrix.machine.device }}
      CONFIG: ${{ matrix.machine.config }}
      SHARD: ${{ matrix.shard }}
    steps:
      - uses: actions/checkout@v5
      - name: Install apart from torch, and free of its image's pins
        id: install
        run: python3 -m venv --clear .gpucts && env -u PIP_CONSTRAINT .gpucts/bin/pip install "$GPUCTS"
      - name: Fetch last night's reports
        if: ${{ needs.last-night.outputs.run }}
        uses: actions/download-artifact@v7
        with:
          name: gpucts-nightly
          path: last-night
          run-id: ${{ needs.last-night.outputs.run }}
          github-token: ${{ github.token }}
      - name: Replay last night's failures
        if: ${{ matrix.shard == 1 }}
        run: |
          set -- last-night/failures/"$LABEL-$DEVICE"*
          status=0
          [ ! -d "$1" ] || timeout 10m .gpucts/bin/gpucts replay --config="$CONFIG" "$@" || status=$?
          if [ $status != 0 ]; then mkdir unresolved && cp -a "$@" unresolved/; fi
          [ $status = 0 ] || [ $status = 5 ] # 5: one could not be judged here
      - name: Run
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: |
          set -- --profile=nightly --seed="$SEED" --device="$DEVICE" --label="$LABEL" --shard="$SHARD/$SHARDS"
          .gpucts/bin/gpucts run --config="$CONFIG" --duration="$DURATION" \
            --report-dir="shards/$LABEL-$SHARD" "$@"
      - name: Keep last night's reproducers until they all pass
        if: ${{ always() }}
        run: |
          [ -d unresolved ] || exit 0
          mkdir -p "shards/$LABEL-$SHARD/failures"
          cp -a --update unresolved/* "shards/$LABEL-$SHARD/failures/"
      - name: Keep reports and reproducers
        if: ${{ always() }}
        uses: actions/upload-artifact@v7
        with:
          name: shard-${{ matrix.machine.label }}-${{ matrix.shard }}
          path: shards
          if-no-files-found: error
          overwrite: true

  report:
    needs: [last-night, test]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - name: Install, without torch
        run: python3 -m venv .gpucts && .gpucts/bin/pip install "$GPUCTS"
      - uses: actions/download-artifact@v7
        with:
          pattern: shard-*
          path: shards
          merge-multiple: true # each holds a folder of its own, since a lone artifact would be given none
      - name: Merge
        run: .gpucts/bin/gpucts merge shards/* -o tonight
      - name: Fetch last night's reports
        if: ${{ !cancelled() && needs.last-night.outputs.run }}
        uses: actions/download-artifact@v7
        with:
          name: gpucts-nightly
          path: last-night
          run-id: ${{ needs.last-night.outputs.run }}
          github-token: ${{ github.token }}
      - name: Compare with last night
        if: ${{ !cancelled() && hashFiles('tonight/run-*.json') }}
        run: |
          status=0
          if [ -d last-night ]; then
            .gpucts/bin/gpucts compare last-night tonight --markdown="$GITHUB_STEP_SUMMARY" || status=$?
            .gpucts/bin/gpucts html last-night tonight -o tonight/report.html
          else
            .gpucts/bin/gpucts html tonight -o tonight/report.html
            echo "There is no earlier night to compare with." | tee "$GITHUB_STEP_SUMMARY"
          fi
          exit $status
      - name: Keep the night, which is tomorrow's baseline
        if: ${{ !cancelled() && hashFiles('tonight/run-*.json') }}
        uses: actions/upload-artifact@v7
        with:
          name: gpucts-nightly
          path: tonight
          retention-days: 30
          overwrite: true
      - name: Publish JUnit, from the shards if they could not be merged
        if: ${{ !cancelled() }}
        uses: mikepenz/action-junit-report@v6
        with:
          report_paths: ${{ hashFiles('tonight/run-*.json') && 'tonight' || 'shards/**' }}/junit-*.xml
          require_tests: true
