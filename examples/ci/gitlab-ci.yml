# Copy to .gitlab-ci.yml in your repository, add gpucts.toml, edit the matrix and add a schedule. See docs/ci.md.
workflow:
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule" || $CI_PIPELINE_SOURCE == "web"

stages: [last-night, test, report]

variables:
  GPUCTS: ./gpucts-0.1.0-py3-none-any.whl # what pip installs: a wheel in your repository, or its URL
  SEED: $CI_PIPELINE_ID # one for all shards, new each night, and kept by a retry
  SHARDS: "2" # as many as SHARD lists
  DURATION: 160m # the job's timeout, less the time to install, replay and upload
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

# torch shares expandable segments through pidfd_getfd, which needs a capability that only the runner can grant.
# In its config.toml:
#   [runners.docker]
#     cap_add = ["SYS_PTRACE"]
#     gpus = "all"                         # NVIDIA
#     devices = ["/dev/kfd", "/dev/dri"]   # AMD
test:
  stage: test
  when: always
  parallel:
    matrix: # LABEL is both the runners' tag and the name in the reports
      - LABEL: h100
        DEVICE: cuda
        CONFIG: gpucts.toml
        SHARD: ["1", "2"]
      - LABEL: mi300
        DEVICE: rocm
        CONFIG: gpucts.toml
        SHARD: ["1", "2"]
  image: registry.example.com/torch:$DEVICE
  tags: [$LABEL]
  timeout: 180m # a runner's own maximum overrides this, and a job that times out uploads nothing
  before_script: # apart from torch, and free of its image's pins
    - python3 -m venv --clear .gpucts && env -u PIP_CONSTRAINT .gpucts/bin/pip install "$GPUCTS"
  script:
    - |
      reports=shards/$LABEL-$SHARD replayed=0 status=0
      set -- last-night/failures/"$LABEL-$DEVICE"*
      if [ "$SHARD" = 1 ] && [ -d "$1" ]; then
        timeout 10m .gpucts/bin/gpucts replay --config="$CONFIG" "$@" || replayed=$?
      fi
      set -- --profile=nightly --seed="$SEED" --device="$DEVICE" --label="$LABEL" --shard="$SHARD/$SHARDS"
      .gpucts/bin/gpucts run --config="$CONFIG" --duration="$DURATION" --report-dir="$reports" "$@" || status=1
      if [ $replayed != 0 ]; then # keep last night's reproducers until they all pass
        mkdir -p "$reports/failures"
        cp -a --update last-night/failures/"$LABEL-$DEVICE"* "$reports/failures/"
        [ $replayed = 5 ] || status=1 # 5: one could not be judged here
      fi
      exit $status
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
    - python3 -m venv .gpucts && .gpucts/bin/pip install "$GPUCTS" # without torch
  script:
    - |
      status=0
      .gpucts/bin/gpucts merge shards/* -o tonight || status=$?
      [ -d tonight ] || exit $status
      if [ -d last-night ]; then
        .gpucts/bin/gpucts html last-night tonight -o tonight/report.html || status=$?
        .gpucts/bin/gpucts compare last-night tonight --markdown=tonight/changes.md || status=$?
      else
        .gpucts/bin/gpucts html tonight -o tonight/report.html
        echo "There is no earlier night to compare with."
      fi
      tar -czf reports.tar.gz -C tonight .
      curl --fail --silent --show-error --header "JOB-TOKEN: $CI_JOB_TOKEN" --upload-file reports.tar.gz "$BASELINE"
      exit $status
  artifacts:
    when: always
    paths: [tonight]
    expire_in: 30 days
