"""The shipped unit under a real systemd, with its own capabilities and sandbox."""

import json
import subprocess
import uuid

import pytest

from tests.deploy.machine import LOGGING, PYTHON, UNITS, Machine
from tests.rig import tools
from tests.rig.containers import Containers
from tests.rig.servers import ACCESS_KEY, SECRET_KEY
from tests.rig.waiting import until

SETTINGS = """
store = "s3://agents/state"
state_dir = "/var/lib/agentstated/state"
[s3]
endpoint_url = "http://127.0.0.1:9000"
region = "us-east-1"
"""
# What root's own commands need, since the service's credentials are its alone.
ADMIN = {
    "AWS_SHARED_CREDENTIALS_FILE": "/etc/agentstated/aws-credentials",
    "AGENTSTATED_ENCRYPTION_IDENTITY_FILE": "/etc/agentstated/identity",
}
AGENT = """
umask 077; mkdir -p ~/.claude/projects/-workspaces-demo; echo private > notes.txt
echo '{"type":"user","sessionId":"'$SESSION'","cwd":"/workspaces/demo"}' \
    > ~/.claude/projects/-workspaces-demo/$SESSION.jsonl
trap 'for n in $(seq 300); do echo $n > last-$n; done; exit' TERM
sleep 1000 & wait
"""


@pytest.fixture(scope="module")
def machine(busybox):
    tools.require_root()
    for program in ("minio", "dockerd", "/lib/systemd/systemd"):
        tools.require(program)
    if subprocess.run([tools.require(PYTHON), "-c", "import ensurepip"], check=False).returncode:
        tools.unavailable(f"{PYTHON} has no venv")
    machine = Machine(Containers())
    try:
        machine.install("/opt/agentstated")
        machine.load(busybox)
        machine.image = busybox
        machine.box.write("/etc/agentstated/config.toml", SETTINGS)
        keys = f"[default]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
        machine.box.write(ADMIN["AWS_SHARED_CREDENTIALS_FILE"], keys, mode=0o600)
        machine.box.write("/etc/agentstated/environment", "AWS_EC2_METADATA_DISABLED=true\n")
        machine.sh("agentstated keygen -o /etc/agentstated/identity")
        machine.sh(f"install -D -m 644 -t {UNITS}/agentstated.service.d /opt/source/deploy/credentials.conf")
        machine.sh("systemctl enable --now agentstated")
        yield machine
        print(machine.sh("cat /var/log/agentstated"))
    finally:
        machine.remove()


@pytest.fixture(autouse=True)
def _healthy(machine):
    until(lambda: machine.holds("agentstated status"))


def ask(machine, *args):
    return machine.box.exec("agentstated", *args, env=ADMIN, check=False).stdout


def run(machine, *flags, command=()):
    return machine.box.exec("docker", "run", "-d", "--network=none", *flags, machine.image, *command).stdout[
        :12
    ]


def start_agent(machine, *flags):
    session = str(uuid.uuid4())
    container = run(machine, "--rm", f"--env=SESSION={session}", *flags, command=("sh", "-ec", AGENT))
    until(lambda: ask(machine, "cat", session, "/workspaces/demo/notes.txt") == "private\n")
    return container, session


def assert_whole(machine, session):
    [row] = until(
        lambda: [r for r in json.loads(ask(machine, "ls", "--json")) if r["id"] == session and not r["live"]]
    )
    assert row["complete"], ask(machine, "show", session)
    assert ask(machine, "cat", session, "/workspaces/demo/last-300") == "300\n"


def test_the_daemon_has_few_capabilities_and_a_read_only_view(machine):
    pid = machine.property("agentstated", "MainPID")
    status = dict(line.split(":\t") for line in machine.sh(f"cat /proc/{pid}/status").splitlines())
    assert int(status["CapEff"], 16).bit_count() == 9
    assert status["NoNewPrivs"] == "1"
    assert not machine.holds(f"touch /proc/{pid}/root/etc/x")


@pytest.mark.parametrize("flags", [(), pytest.param(("--tty",), marks=pytest.mark.soak)])
def test_the_last_writes_of_a_removed_container_are_kept(machine, flags):
    container, session = start_agent(machine, *flags)
    followed = json.loads(ask(machine, "status", "--json"))["containers"]
    assert [(c["access"], c["exposure"]) for c in followed if c["id"][:12] == container] == [("direct", None)]
    machine.sh(f"docker stop {container}")
    assert_whole(machine, session)


def state(machine, container):
    return machine.sh(f"docker exec {container} cut -d' ' -f3 /proc/1/stat")


def test_a_labelled_container_gets_its_session_as_another_user(machine):
    container, session = start_agent(machine, "--label=agentstated.workspace=w")
    machine.sh(f"docker stop {container}")
    target = run(
        machine, "--label=agentstated.workspace=w", "--label=agentstated.restore=latest", "--user=other"
    )
    until(lambda: machine.holds(f"docker exec {target} test -e /tmp/.agentstated-restored"))
    until(lambda: state(machine, target) == "S")
    files = f"notes.txt last-300 /home/other/.claude/projects/-workspaces-demo/{session}.jsonl"
    assert machine.sh(f"docker exec {target} stat -c %u:%a {files}").split() == ["1001:600"] * 3
    machine.sh(f"docker rm --force {target}")


@pytest.mark.parametrize("whom", ["all", pytest.param("main", marks=pytest.mark.soak)])
def test_killing_the_service_leaves_no_container_frozen(machine, whom):
    # A new daemon would thaw it too, so none may start. A silent store keeps the restore waiting.
    drop_in = f"{UNITS}/agentstated.service.d/once.conf"
    machine.box.write(drop_in, "[Service]\nRestart=no\n")
    machine.sh("systemctl daemon-reload; systemctl kill --signal=STOP minio")
    try:
        target = run(machine, "--label=agentstated.restore=latest", "--user=other")
        until(lambda: state(machine, target) == "T")
        # The guard is held still, as it might otherwise be the one that thaws.
        machine.sh("systemctl kill --signal=STOP agentstated" if whom == "all" else "true")
        machine.sh(f"systemctl kill --signal=KILL --kill-who={whom} agentstated")
        until(lambda: state(machine, target) == "S")
        until(lambda: machine.property("agentstated", "ActiveState") == "failed")
        machine.sh(f"docker rm --force {target}")
    finally:
        machine.sh(f"systemctl kill --signal=CONT minio; rm {drop_in}; systemctl daemon-reload")
        machine.sh("systemctl restart agentstated")


@pytest.mark.soak
def test_reloads_and_a_restart_of_docker_keep_the_process(machine):
    pid = machine.property("agentstated", "MainPID")
    machine.sh("systemctl reload agentstated")
    until(lambda: machine.holds("grep 'reloaded the settings' /var/log/agentstated"))
    machine.box.write("/etc/agentstated/config.toml", "[metrics]\nport = 9477\n", append=True)
    machine.sh("systemctl reload agentstated")
    until(lambda: machine.holds("busybox wget -qO- 127.0.0.1:9477 | grep 'agentstated_ready 1'"))
    _, session = start_agent(machine)
    machine.sh("systemctl restart docker")
    assert_whole(machine, session)
    start_agent(machine)
    assert machine.property("agentstated", "MainPID") == pid
    assert machine.property("agentstated", "ActiveState") == "active"


@pytest.mark.soak
def test_the_watchdog_replaces_a_daemon_that_hangs(machine):
    drop_in = f"{UNITS}/agentstated.service.d/quick.conf"
    machine.box.write(drop_in, "[Service]\nWatchdogSec=4\nTimeoutAbortSec=1\n")
    machine.sh("systemctl daemon-reload; systemctl restart agentstated")
    container, session = start_agent(machine)
    assert machine.property("agentstated", "NRestarts") == "0"
    machine.sh(f"kill -STOP {machine.property('agentstated', 'MainPID')}")
    until(lambda: machine.property("agentstated", "NRestarts") == "1" and machine.holds("agentstated status"))
    machine.sh(f"docker stop {container}; rm {drop_in}; systemctl daemon-reload")
    assert_whole(machine, session)
    machine.sh("systemctl restart agentstated")


def test_a_developer_is_told_how_to_reach_the_service(machine):
    done = machine.box.exec("agentstated", "status", user="developer", check=False)
    assert (done.returncode, "sudo" in done.stderr) == (9, True)
    keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
    container, session = start_agent(machine)
    assert session in machine.sh("agentstated ls", user="developer", env=keys)
    machine.sh(f"docker stop {container}")
    done = machine.box.exec(
        "agentstated", "ls", "--store=/var/lib/agentstated/store", user="developer", check=False
    )
    assert (done.returncode, "sudo agentstated ls" in done.stderr) == (5, True)


@pytest.mark.soak
def test_the_user_unit_captures_for_a_developer_without_root(machine):
    env = {"XDG_RUNTIME_DIR": "/run/user/1500", "PATH": "/home/developer/.local/bin:/usr/bin"}
    developer = {"user": "developer", "env": env}
    machine.sh("systemctl start developer")
    machine.install("/home/developer/.local/lib/agentstated", "--user", **developer)
    machine.box.write(
        "/home/developer/.config/systemd/user/service.d/log.conf",
        LOGGING.replace("/var/log", "%h"),
        user="developer",
    )
    start = "systemctl --user enable --now agentstated || { cat ~/agentstated; false; }"
    machine.sh(f"systemctl --user daemon-reload; {start}", **developer)
    container, session = start_agent(machine)
    until(lambda: session in machine.sh("agentstated ls --json", **developer))
    assert "exec" in machine.sh("agentstated status", **developer)
    machine.sh(f"systemctl stop developer; docker stop {container}")


def test_containers_stopped_at_shutdown_are_stored_before_the_network_goes(machine):
    _, session = start_agent(machine)
    machine.sh(": > /var/log/docker; : > /var/log/agentstated")
    machine.shut_down()
    machine.boot()
    # What the second boot could send is no evidence, so the first one's last words are checked.
    assert "stopped, with everything stored" in machine.sh("cat /var/log/agentstated")
    assert machine.sh("grep -ac 'Starting up' /var/log/docker") == "1"
    until(lambda: machine.holds("agentstated status"))
    assert_whole(machine, session)
