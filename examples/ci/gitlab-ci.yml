# Copy to .gitlab-ci.yml in a repository that holds gpucts, edit the matrix and add a schedule. See docs/ci.md.
workflow:
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule" || $CI_PIPELINE_SOURCE == "web"

stages: [last-night, test, report]

variables:
  SEED: $CI_PIPELINE_ID # one for all shards, new each night, and kept by a retry
  SHARDS: "2" # as many as SHARD lists
  REQUIRED: vmm allocator ipc segment_reduce igamma toolchain
  # The package registry, because the artifacts API finds only the latest green pipeline.
  BASELINE: $CI_API_V4_URL/projects/$CI_PROJECT_ID/packages/generic/gpucts-nightly/$CI_COMMIT_REF_SLUG/reports.tar.gz

last-night:
  stage: last-night
  image: python:3.12
  script:
    - |
      answer=$(curl --silent --show-error --location --header "JOB-TOKEN: $CI_JOB_TOKEN" \
        --output reports.tar.gz --write-out '%{http_code}' "$BASELINE")
      case $answer in
        200) mkdir last-night && tar -xzf reports.tar.gz -C last-night ;;
        404) echo "There is no earlier night." ;;
        *) echo "Last night's reports could not be fetched: HTTP $answer" && exit 1 ;;
      esac
  artifacts:
    paths: [last-night]
    expire_in: 2 days

test:
  stage: test
  when: always
  parallel:
    matrix: # LABEL is both the runners' tag and the name in the reports
      - { LABEL: h100, DEVICE: cuda, SHARD: ["1", "2"] }
      - { LABEL: mi300, DEVICE: rocm, SHARD: ["1", "2"] }
  tags: [$LABEL]
  timeout: 3h
  before_script:
    - make install # beside the torch that python3 imports
  script:
    - |
      reports=shards/$LABEL-$SHARD replayed=0 ran=0
      set -- last-night/failures/"$LABEL-$DEVICE"*
      if [ "$SHARD" = 1 ] && [ -d "$1" ]; then
        .venv/bin/gpucts replay "$@" || [ $? = 5 ] || replayed=1
      fi
      set --
      for name in $REQUIRED; do set -- "$@" --require="$name"; done
      .venv/bin/gpucts run --profile=nightly --seed="$SEED" --device="$DEVICE" --label="$LABEL" \
        --shard="$SHARD/$SHARDS" --report-dir="$reports" -n 4 "$@" || ran=1
      if [ $replayed = 1 ]; then # keep the reproducers for tomorrow while one still fails
        mkdir -p "$reports/failures"
        cp -a --update last-night/failures/"$LABEL-$DEVICE"* "$reports/failures/"
      fi
      [ $replayed$ran = 00 ]
  artifacts:
    when: always
    paths: [shards]
    reports:
      junit: shards/*/junit-*.xml
    expire_in: 30 days

report:
  stage: report
  when: always
  image: python:3.12
  before_script:
    - python3 -m venv .venv && .venv/bin/pip install . # without torch
  script:
    - |
      status=0
      .venv/bin/gpucts merge shards/* -o tonight || status=$?
      [ -d tonight ] || exit $status
      if [ -d last-night ]; then
        .venv/bin/gpucts html last-night tonight -o tonight/report.html
        .venv/bin/gpucts compare last-night tonight --markdown=tonight/changes.md || status=$?
      else
        .venv/bin/gpucts html tonight -o tonight/report.html
        echo "There is no earlier night to compare with."
      fi
      tar -czf reports.tar.gz -C tonight .
      curl --fail --silent --show-error --header "JOB-TOKEN: $CI_JOB_TOKEN" --upload-file reports.tar.gz "$BASELINE"
      exit $status
  artifacts:
    when: always
    paths: [tonight]
    expire_in: 30 days
