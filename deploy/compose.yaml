# The daemon beside a SeaweedFS server. docs/service.md explains it.
x-credentials: &credentials
  AWS_ACCESS_KEY_ID: agentstated
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it in deploy/.env}

x-client: &client
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment:
    <<: *credentials
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_DEFAULT_REGION: us-east-1
    AGENTSTATED_STORE: s3://agents/state
  cap_drop: [ALL]
  read_only: true

services:
  daemon:
    <<: *client
    # Direct access goes through the host's /proc. agentstated.service says what each capability is for.
    pid: host
    cap_add: [SYS_PTRACE, DAC_OVERRIDE, CHOWN, FOWNER, KILL]
    # Docker's AppArmor profile hides the streams by which the daemon delays a container's removal.
    security_opt: ["no-new-privileges:true", "apparmor:unconfined"]
    tmpfs: [/tmp]
    volumes:
      - state:/var/lib/agentstated
      - {type: bind, source: /var/run/docker.sock, target: /var/run/docker.sock}
      # Workspaces are named after the host, so its id has to outlive this container.
      - {type: bind, source: /etc/machine-id, target: /etc/machine-id, read_only: true}
    ulimits: {core: 0}
    # Keep this above shutdown_deadline.
    stop_grace_period: 45s
    restart: unless-stopped
    depends_on:
      bucket: {condition: service_completed_successfully}
      s3: {condition: service_healthy}

  bucket:
    <<: *client
    # Or the image would make a new volume each time.
    tmpfs: [/var/lib/agentstated]
    entrypoint: [python, -c]
    command:
      - |
        import boto3
        s3 = boto3.client("s3")
        if "agents" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="agents")
    depends_on:
      s3: {condition: service_healthy}

  # The only way to the server, which asks for the key.
  s3:
    image: alpine/socat:1.8.0.3
    command: ["TCP-LISTEN:8333,fork,reuseaddr,nodelay,backlog=256", "UNIX-CONNECT:/sockets/s3.sock"]
    # The server makes its socket as a user of its own.
    cap_drop: [ALL]
    cap_add: [DAC_OVERRIDE]
    read_only: true
    init: true
    labels: {agentstated.enable: "false"}
    ports: ["127.0.0.1:${S3_PORT:-8333}:8333"]
    volumes: ["sockets:/sockets"]
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:8333/status"]
      interval: 3s
      start_period: 2m
    restart: unless-stopped
    depends_on: [seaweedfs]

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    # Its other ports ask for no key, and any user of the host can reach a container's address. So it has none.
    network_mode: none
    command: >-
      server -dir=/data -ip=127.0.0.1 -master.telemetry=false
      -s3 -s3.port.iceberg=0 -s3.localSocket=/tmp/s3.sock
    environment: *credentials
    labels: {agentstated.enable: "false"}
    volumes: ["objects:/data", "sockets:/tmp"]
    restart: unless-stopped

volumes:
  state:
  objects:
  sockets:
