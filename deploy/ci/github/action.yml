name: agentstated
description: Keep a job's Claude Code state in S3, whether the job passes, fails or is cancelled.

inputs:
  command:
    description: >-
      `run` starts the agent's container and keeps its state. For an agent that another step starts, use `check`
      before that step and `sync` after it, with `if: always()`. `prune` applies retention.
    required: true
  store:
    description: s3://bucket/prefix, or a folder that outlives the job.
    required: true
  docker-args:
    description: For `run`, what follows `docker run`. Each line is one argument, taken as it is.
  workspace:
    description: For `run`, or `sync` of a root, the sessions' workspace.
  restore:
    description: For `run`, a session to restore first, or `latest` in the workspace.
  container:
    description: For `sync`, the container to read.
  root:
    description: For `sync`, the folder to read as a container's /. Only this job's sessions are taken.
  tags:
    description: More tags, one KEY=VALUE a line.
  retain:
    description: How long the sessions are kept after their last write, such as 14d.
  include:
    description: More files to keep, one glob a line.
  mask-env:
    description: The variables whose values are masked, by name. Set them in this step's `env`.
  secrets-key:
    description: >-
      A key from `agentstated keygen`, as a secret. Masked bytes are sealed with it, and a restore needs it to be
      exact. Without one, they are lost with the runner.
  deadline:
    description: How long storing may take. What is left becomes an artifact of the run.
    default: 2m
  allow-empty:
    description: Whether finding nothing to keep is fine.
    default: "false"
  max-age:
    description: For `prune`, when to remove sessions that have no `retain` of their own, such as 90d.

runs:
  using: composite
  steps:
    - id: prepare
      if: inputs.command == 'sync' || success()
      shell: bash
      env:
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_STORE: ${{ inputs.store }}
        INPUT_SECRETS_KEY: ${{ inputs.secrets-key }}
      run: exec bash "$GITHUB_ACTION_PATH/step.sh" prepare

    # With exec, a cancellation's signals reach agentstated.
    - id: run
      if: inputs.command == 'run' && success()
      shell: bash
      env:
        JOB_FOLDER: ${{ steps.prepare.outputs.folder }}
        INPUT_STORE: ${{ inputs.store }}
        INPUT_DOCKER_ARGS: ${{ inputs.docker-args }}
        INPUT_WORKSPACE: ${{ inputs.workspace }}
        INPUT_RESTORE: ${{ inputs.restore }}
        INPUT_TAGS: ${{ inputs.tags }}
        INPUT_RETAIN: ${{ inputs.retain }}
        INPUT_INCLUDE: ${{ inputs.include }}
        INPUT_MASK_ENV: ${{ inputs.mask-env }}
        INPUT_DEADLINE: ${{ inputs.deadline }}
        INPUT_ALLOW_EMPTY: ${{ inputs.allow-empty }}
      run: exec bash "$JOB_FOLDER/step.sh" run

    - id: keep
      if: always() && steps.prepare.outputs.folder
      shell: bash
      env:
        JOB_FOLDER: ${{ steps.prepare.outputs.folder }}
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_STORE: ${{ inputs.store }}
        RUN_OUTCOME: ${{ steps.run.outcome }}
        JOB_CONTAINER: ${{ job.container.id }}
        INPUT_CONTAINER: ${{ inputs.container }}
        INPUT_ROOT: ${{ inputs.root }}
        INPUT_WORKSPACE: ${{ inputs.workspace }}
        INPUT_TAGS: ${{ inputs.tags }}
        INPUT_RETAIN: ${{ inputs.retain }}
        INPUT_INCLUDE: ${{ inputs.include }}
        INPUT_MASK_ENV: ${{ inputs.mask-env }}
        INPUT_DEADLINE: ${{ inputs.deadline }}
        INPUT_ALLOW_EMPTY: ${{ inputs.allow-empty }}
      run: exec bash "$JOB_FOLDER/step.sh" keep

    - if: always() && steps.keep.outputs.leftovers
      uses: actions/upload-artifact@v4
      with:
        name: ${{ steps.keep.outputs.artifact }}
        path: ${{ steps.keep.outputs.leftovers }}
        compression-level: 0

    - if: inputs.command == 'prune' && success()
      shell: bash
      env:
        INPUT_STORE: ${{ inputs.store }}
        INPUT_MAX_AGE: ${{ inputs.max-age }}
      run: exec bash "$GITHUB_ACTION_PATH/step.sh" prune
