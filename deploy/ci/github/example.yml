# A workflow to copy. It expects this project at .github/agentstated; `uses: OWNER/REPO/deploy/ci/github@REF` works too.
name: agent

on:
  workflow_dispatch:
    inputs:
      prompt:
        required: true
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

env:
  STORE: s3://my-bucket/ci

jobs:
  # The action starts the agent's container.
  with-run:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
          persist-credentials: false
      - uses: ./.github/agentstated/deploy/ci/github
        env:
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          PROMPT: ${{ inputs.prompt }}
        with:
          command: run
          store: ${{ env.STORE }}
          secrets-key: ${{ secrets.AGENTSTATED_SECRETS_KEY }}
          retain: 14d
          mask-env: ANTHROPIC_API_KEY
          docker-args: |
            --env=ANTHROPIC_API_KEY
            --env=PROMPT
            --volume=${{ github.workspace }}:/work
            --workdir=/work
            my-agent-image
            sh
            -c
            exec claude -p -- "$PROMPT"

  # The job is itself inside the container, whose image has bash and Python.
  with-sync:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    container: my-agent-image
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
          persist-credentials: false
      - uses: ./.github/agentstated/deploy/ci/github
        env:
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        with:
          command: check
          store: ${{ env.STORE }}
      - run: exec claude -p -- "$PROMPT"
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          PROMPT: ${{ inputs.prompt }}
      - uses: ./.github/agentstated/deploy/ci/github
        if: always()
        env:
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
        with:
          command: sync
          store: ${{ env.STORE }}
          root: /
          secrets-key: ${{ secrets.AGENTSTATED_SECRETS_KEY }}
          retain: 14d
          include: reports/**
          mask-env: ANTHROPIC_API_KEY

  prune:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: ./.github/agentstated/deploy/ci/github
        env:
          AWS_ACCESS_KEY_ID: ${{ secrets.PRUNER_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.PRUNER_SECRET_ACCESS_KEY }}
        with:
          command: prune
          store: ${{ env.STORE }}
