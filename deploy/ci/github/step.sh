#!/usr/bin/env bash
# The steps of action.yml. Every input arrives in the environment.
set -eo pipefail

home=$RUNNER_TEMP/agentstated
PATH=$PATH:$home/venv/bin
export AGENTSTATED_STORE=$INPUT_STORE AGENTSTATED_STATE_DIR=$home/state
if [[ $JOB_FOLDER && -e $JOB_FOLDER/secrets.key ]]; then export AGENTSTATED_SECRETS_KEY_FILE=$JOB_FOLDER/secrets.key; fi

fail() {
  echo "::error::agentstated: $1"
  exit 2
}

# Adds each line of $2 that is not blank to `words`, after the prefix $1.
add() {
  local line
  while IFS= read -r line; do
    if [[ $line = *[![:space:]]* ]]; then words+=("$1$line"); fi
  done <<<"$2"
}

add_capture_options() {
  words+=(
    "--tag=repository=$GITHUB_REPOSITORY" "--tag=run=$GITHUB_RUN_ID" "--tag=attempt=$GITHUB_RUN_ATTEMPT"
    "--tag=job=$GITHUB_JOB" "--tag=commit=$GITHUB_SHA"
    "--summary=$JOB_FOLDER/summary.md" "--leftovers=$JOB_FOLDER/leftovers.tar"
  )
  add --tag= "$INPUT_TAGS"
  add --include= "$INPUT_INCLUDE"
  add --mask-env= "${INPUT_MASK_ENV//[[:space:]]/,}"
  add --retain= "$INPUT_RETAIN"
  add --deadline= "$INPUT_DEADLINE"
  case $INPUT_ALLOW_EMPTY in
    true) words+=(--allow-empty) ;;
    false) ;;
    *) fail "allow-empty takes true or false" ;;
  esac
}

prepare() {
  [[ $INPUT_COMMAND =~ ^(check|run|sync|prune)$ ]] || fail "command takes check, run, sync or prune"
  [[ $INPUT_STORE ]] || fail "set store: the default one would vanish with the runner"
  mkdir -p "$home"
  # The runner makes the files for a step's outputs as the step begins, so the oldest dates the job's start.
  if [[ ! -e $home/began ]]; then
    oldest=$GITHUB_OUTPUT
    for file in "${GITHUB_OUTPUT%/*}"/*; do
      if [[ $file -ot $oldest ]]; then oldest=$file; fi
    done
    touch -r "$oldest" "$home/began"
  fi
  if ! command -v agentstated >/dev/null; then
    python3 -I -m venv "$home/venv"
    "$home/venv/bin/pip" install --quiet "$GITHUB_ACTION_PATH/../../.."
  fi
  # Once the agent has run, a store that is down is a reason to write leftovers, not to stop.
  [[ $INPUT_COMMAND = sync ]] || agentstated doctor --store-only
  if [[ $INPUT_COMMAND =~ ^(run|sync)$ ]]; then
    folder=$(mktemp -d "$home/XXXXXXXX")
    # The action may lie in a checkout that the agent's container can write to.
    cp "$0" "$folder/step.sh"
    if [[ $INPUT_SECRETS_KEY ]]; then (umask 077 && printf '%s\n' "$INPUT_SECRETS_KEY" >"$folder/secrets.key"); fi
    echo "folder=$folder" >>"$GITHUB_OUTPUT"
  fi
}

run() {
  add_capture_options
  add --workspace= "$INPUT_WORKSPACE"
  add --restore= "$INPUT_RESTORE"
  # A cancelled step is killed after ten seconds. If its timeout-minutes ran out, no later step of ours runs.
  words+=(--grace=9s -- "--cidfile=$JOB_FOLDER/container")
  add "" "$INPUT_DOCKER_ARGS"
  exec agentstated run "${words[@]}"
}

keep() {
  trap report EXIT
  add_capture_options
  if [[ $INPUT_COMMAND = sync ]]; then
    [[ $INPUT_CONTAINER$INPUT_ROOT ]] || fail "sync needs container or root"
    if [[ $INPUT_ROOT ]]; then
      words+=("--root=$INPUT_ROOT" "--newer-than=$home/began")
      # Other jobs may be at work on this machine now, each in its own checkout.
      if [[ $INPUT_ROOT -ef / && ! $JOB_CONTAINER && $RUNNER_ENVIRONMENT != github-hosted ]]; then
        words+=("--within=$GITHUB_WORKSPACE")
      fi
    fi
    add --workspace= "$INPUT_WORKSPACE"
    agentstated sync "${words[@]}" ${INPUT_CONTAINER:+-- "$INPUT_CONTAINER"}
  elif [[ -s $JOB_FOLDER/container && (! -e $JOB_FOLDER/summary.md || $RUN_OUTCOME = cancelled) ]]; then
    # The ten seconds of a cancellation may not have been enough for `run`. It has then kept its container.
    container=$(<"$JOB_FOLDER/container")
    if docker stop -t 2 "$container" >/dev/null 2>&1; then
      rm -f "$JOB_FOLDER/summary.md" "$JOB_FOLDER/leftovers.tar"
      agentstated sync "${words[@]}" "$container"
      docker rm -v "$container" >/dev/null
    fi
  fi
}

report() {
  rm -f "$JOB_FOLDER/secrets.key"
  if [[ -e $JOB_FOLDER/summary.md ]]; then cat "$JOB_FOLDER/summary.md" >>"$GITHUB_STEP_SUMMARY"; fi
  if [[ -e $JOB_FOLDER/leftovers.tar ]]; then
    echo "leftovers=$JOB_FOLDER/leftovers.tar"
    echo "artifact=agentstated-leftovers-$GITHUB_JOB-${JOB_FOLDER##*/}"
  fi >>"$GITHUB_OUTPUT"
}

prune() {
  add --max-age= "$INPUT_MAX_AGE"
  exec agentstated prune --all-hosts "${words[@]}"
}

words=()
"$1"
