"""The installer's choice of engine, in a mount namespace with stand-ins for the programs that it runs."""

import os
import subprocess

import pytest

from agentstated.runtimes.procfs.exit_delay import DEFAULT_HOOKS, HOOK
from tests.rig.host import PROJECT

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="it needs a mount namespace")

STAND_INS = {
    "systemctl": 'echo "systemctl $*"',
    "podman": "echo podman version 5.4.2",
    "python3": '[ "$2" != venv ] || { mkdir -p "$3/bin"; ln -s /bin/true "$3/bin/python"; }',
}
PREPARE = """
source=$1; shift
cd "$source"
for folder in /etc /run /opt /usr/local /usr/share; do mount -t tmpfs tmpfs $folder; done
[ -z "$READ_ONLY" ] || mount -o remount,ro /usr/share
mkdir /etc/agentstated
printf AWS_REGION=somewhere > /etc/agentstated/environment
for socket in $SOCKETS; do install -D /dev/null $socket; done
cp -r --no-preserve=ownership deploy /opt
/opt/deploy/install "$@"
find /usr/share /etc -name agentstated.json
cat /etc/agentstated/environment
"""
ROOTFUL, ROOTLESS = "/run/podman/podman.sock", "/run/user/1500/docker.sock"


@pytest.fixture
def install(tmp_path):
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def run(*flags, sockets=(), read_only=""):
        env = {"PATH": f"{tmp_path}:/usr/bin", "HOME": str(tmp_path), "SOCKETS": " ".join(sockets)}
        env |= {"SUDO_UID": "1500", "XDG_RUNTIME_DIR": "/run/user/1500", "READ_ONLY": read_only}
        command = ["unshare", "--mount", "--propagation=private", "sh", "-ec", PREPARE, "sh", PROJECT, *flags]
        return subprocess.run(
            command, env=env, check=True, capture_output=True, text=True
        ).stdout.splitlines()

    return run


def test_the_callers_rootless_engine_is_named_on_a_line_of_its_own(install):
    assert install(sockets=[ROOTLESS])[-2:] == ["AWS_REGION=somewhere", f"DOCKER_HOST=unix://{ROOTLESS}"]


def test_the_service_gets_the_engine_that_the_commands_find(install):
    lines = install(sockets=[ROOTFUL, ROOTLESS])
    assert any(f"the engine at {ROOTFUL}" in line for line in lines)
    assert lines[-2:] == [f"{DEFAULT_HOOKS}/{HOOK}", "AWS_REGION=somewhere"]


@pytest.mark.parametrize("flags", [[], ["--user"]])
def test_podmans_socket_is_enabled_where_no_engine_listens(install, flags):
    assert f"systemctl {''.join(flags) or '--system'} enable --now podman.socket" in install(*flags)


def test_the_hook_goes_in_etc_where_usr_is_read_only(install):
    assert f"/etc/agentstated/hooks.d/{HOOK}" in install(read_only="yes")
