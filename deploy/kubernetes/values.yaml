# docs/kubernetes.md goes from nothing to a resumed pod.

# Required: the image that deploy/Dockerfile builds.
image: ""
imagePullSecrets: []

# Required, such as s3://my-bucket/agents.
store: ""
# A Secret whose entries become variables, such as AWS_ACCESS_KEY_ID. Leave it empty for a workload identity.
credentialsSecret: ""
# A Secret whose entry `key` is a file from `agentstated keygen`. It seals what is masked, on every node.
keySecret: agentstated-key
# Any other settings, as TOML text. config.example.toml has them all.
settings: ""

# Captures and restores pods that are not changed.
daemonSet:
  enabled: true
  # These two folders are the node's. The second holds what the store has yet to acknowledge.
  nriDir: /var/run/nri
  stateDir: /var/lib/agentstated
  metricsPort: 9464
  serviceAccountAnnotations: {}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
  priorityClassName: ""
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 1Gi}

# Agents that each run with a sidecar, by name. Each entry is merged over agentDefaults.
agents: {}
#  shop:
#    secret: shop-secrets
#    container:
#      image: my-agent
#      command: [claude, -p, --continue, Carry on]

agentDefaults:
  # Job, Deployment or Pod.
  kind: Job
  # Within the release's namespace. By default, it is the agent's name.
  workspace: ""
  # A session's id, `latest`, or "" for none.
  restore: latest
  # More options of `agentstated sidecar`, such as [--retain, 14d].
  args: []
  # The agent's uid and gid. The sidecar has the same.
  user: 1000
  # These, /tmp and extraPaths are emptyDirs, which hide what the image has there. Nothing else is captured.
  home: /home/agent
  workdir: /workspace
  extraPaths: []
  # A Secret whose entries become the agent's variables. The sidecar is given them too, to mask them.
  secret: ""
  # The agent's container, as in a pod's spec. Its `env` also goes to the sidecar.
  container: {}
  # They run before the restore, with the agent's volumes. What they write is the base, and is not stored.
  initContainers: []
  # More fields of the pod's spec.
  pod:
    terminationGracePeriodSeconds: 60
    automountServiceAccountToken: false
  # How long the restore may take before the sidecar is started again.
  restoreSeconds: 300
  sidecarResources:
    requests: {cpu: 50m, memory: 96Mi}
    limits: {memory: 512Mi}

# Applies settings.retention, and each session's own `retain`, to the whole store.
prune:
  enabled: true
  schedule: "17 3 * * *"
  # Only these credentials need the right to delete. By default they are credentialsSecret.
  credentialsSecret: ""
  serviceAccountAnnotations: {}
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
