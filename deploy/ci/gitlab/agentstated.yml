# Include this file, and extend .agentstated-sync or .agentstated-run. docs/ci.md lists the variables.
# The scripts are POSIX sh.

.agentstated-functions: &functions |
  agentstated_folder=$CI_PROJECT_DIR.tmp/agentstated-$CI_JOB_ID

  agentstated_cli() (
    if [ -e "$agentstated_folder/secrets.key" ]; then export AGENTSTATED_SECRETS_KEY_FILE="$agentstated_folder/secrets.key"; fi
    PATH=$PATH:$agentstated_folder/venv/bin AGENTSTATED_STATE_DIR=$agentstated_folder/state agentstated "$@"
  )

  agentstated_fail() {
    echo "agentstated: $1" >&2
    exit 2
  }

  agentstated_check() {
    [ -n "$AGENTSTATED_STORE" ] || agentstated_fail "set AGENTSTATED_STORE: the default store would vanish with the job"
    mkdir -p "$agentstated_folder"
    touch "$agentstated_folder/began"
    if [ -n "$AGENT_STATE_SECRETS_KEY" ]; then
      (umask 077 && printf '%s\n' "$AGENT_STATE_SECRETS_KEY" >"$agentstated_folder/secrets.key")
      # The script's commands, the agent among them, have no use for it.
      unset AGENT_STATE_SECRETS_KEY
    fi
    if ! command -v agentstated >/dev/null; then
      [ -n "$AGENT_STATE_PACKAGE" ] || agentstated_fail "add it to the image, or set AGENT_STATE_PACKAGE for pip"
      python3 -I -m venv "$agentstated_folder/venv"
      "$agentstated_folder/venv/bin/pip" install --quiet -- "$AGENT_STATE_PACKAGE"
    fi
    agentstated_cli doctor --store-only
    touch "$agentstated_folder/checked"
  }

  # Takes `run` or `sync`, and the arguments that follow the options.
  agentstated_capture() (
    verb=$1
    shift
    set -f
    IFS=$(printf '\n\r')
    for tag in $AGENT_STATE_TAGS; do set -- "--tag=$tag" "$@"; done
    for glob in $AGENT_STATE_INCLUDE; do set -- "--include=$glob" "$@"; done
    unset IFS
    for name in $AGENT_STATE_MASK_ENV; do set -- "--mask-env=$name" "$@"; done
    case ${AGENT_STATE_ALLOW_EMPTY:-false} in
      true) set -- --allow-empty "$@" ;;
      false) ;;
      *) agentstated_fail "AGENT_STATE_ALLOW_EMPTY takes true or false" ;;
    esac
    agentstated_cli "$verb" \
      "--tag=repository=$CI_PROJECT_PATH" "--tag=run=$CI_PIPELINE_ID" "--tag=attempt=$CI_JOB_ID" \
      "--tag=job=$CI_JOB_NAME" "--tag=commit=$CI_COMMIT_SHA" \
      "--summary=$agentstated_folder/summary.md" "--leftovers=$agentstated_folder/leftovers.tar" \
      "--deadline=${AGENT_STATE_DEADLINE:-2m}" ${AGENT_STATE_RETAIN:+"--retain=$AGENT_STATE_RETAIN"} "$@"
  )

  # Takes what follows `docker run`. A job calls it once.
  agentstated_run() {
    agentstated_capture run ${AGENT_STATE_WORKSPACE:+"--workspace=$AGENT_STATE_WORKSPACE"} \
      ${AGENT_STATE_RESTORE:+"--restore=$AGENT_STATE_RESTORE"} -- "--cidfile=$agentstated_folder/container" "$@"
  }

  # The agent could write to the checkout, so nothing that lies at the artifacts' path is trusted.
  agentstated_report() {
    rm -rf "$CI_PROJECT_DIR/agentstated-job"
    mkdir "$CI_PROJECT_DIR/agentstated-job"
    if [ -e "$agentstated_folder/summary.md" ]; then cat "$agentstated_folder/summary.md"; fi
    for file in "$agentstated_folder/summary.md" "$agentstated_folder/leftovers.tar"; do
      if [ -e "$file" ]; then mv "$file" "$CI_PROJECT_DIR/agentstated-job/"; fi
    done
    rm -rf "$agentstated_folder"
  }

.agentstated-job:
  variables:
    AFTER_SCRIPT_IGNORE_ERRORS: "false"
  artifacts:
    when: always
    access: developer
    paths:
      - agentstated-job/

# For a job that runs the agent in the job's own container.
.agentstated-sync:
  extends: .agentstated-job
  before_script:
    - *functions
    - agentstated_check
  after_script:
    - *functions
    - |
      status=0
      if [ -e "$agentstated_folder/checked" ]; then
        # On a shell runner, other jobs may be at work now, each in its own checkout.
        agentstated_capture sync --root=/ "--newer-than=$agentstated_folder/began" \
          ${CI_SHARED_ENVIRONMENT:+"--within=$CI_PROJECT_DIR"} \
          ${AGENT_STATE_WORKSPACE:+"--workspace=$AGENT_STATE_WORKSPACE"} || status=$?
      fi
      agentstated_report
      exit "$status"

# For a job that has Docker. Its script calls agentstated_run in place of `docker run`.
.agentstated-run:
  extends: .agentstated-job
  before_script:
    - *functions
    - agentstated_check
  after_script:
    - *functions
    - |
      status=0
      # A cancellation may have killed `run` before it could finish.
      if [ -s "$agentstated_folder/container" ] && [ ! -e "$agentstated_folder/summary.md" ]; then
        container=$(cat "$agentstated_folder/container")
        if docker stop -t 2 "$container" >/dev/null 2>&1; then
          agentstated_capture sync "$container" && docker rm -v "$container" >/dev/null || status=$?
        fi
      fi
      agentstated_report
      exit "$status"

# It runs in a scheduled pipeline that sets AGENT_STATE_PRUNE to true.
agentstated-prune:
  # Every pipeline has this stage, whatever its `stages` are.
  stage: .post
  needs: []
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule" && $AGENT_STATE_PRUNE == "true"
  before_script:
    - *functions
    - agentstated_check
  script:
    - agentstated_cli prune --all-hosts ${AGENT_STATE_MAX_AGE:+"--max-age=$AGENT_STATE_MAX_AGE"}
  after_script:
    - *functions
    - rm -rf "$agentstated_folder"
