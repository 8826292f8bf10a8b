"""The images that scenarios start from, and the repository that they clone and push to."""

import hashlib
import io
import os
import subprocess
import tarfile
from functools import cache
from pathlib import Path

from tests.differential.operations import BASE_FILES
from tests.rig import images
from tests.rig.agents import WORK
from tests.rig.engine import docker

ORIGIN = "/origin"
LIBRARY = Path(__file__).with_name("turn.sh").read_text()
FILES = f"""
for file in {" ".join(BASE_FILES)}; do
    mkdir -p "$(dirname $file)"; echo ${{file##*/}} | cut -c -4 > $file
done
chmod 755 *.sh; ln -s src/a.py link; printf 'build\\n*.log\\n' > .gitignore
touch -t 202501010000 two.py src/*
"""
INIT = "git init -q; git add -A; git commit -qm first"
_SET_UP = f"""
ln -s git /bin/git-receive-pack; ln -s git /bin/git-upload-pack; mkdir -p /usr/share/git-core/templates
git config --system init.defaultBranch main
git config --system maintenance.auto false; git config --system receive.autogc false
mkdir /tmp/first; cd /tmp/first; {FILES}
{INIT}
mkdir node_modules; echo dep > node_modules/x; echo fund=false > .npmrc; git add -A; git commit -qm second
git clone -q --bare --no-local . {ORIGIN}; cd {WORK}; rm -rf /tmp/first
"""
_CONTENTS = {
    "clone": f"git clone -q --no-local {ORIGIN} .; echo old > untracked; mkdir build; echo old > build/out",
    "none": FILES,
    "empty": "",
}


@cache
def image(contents):
    """Its working directory holds a "clone", the same files with "none" of git's, or is "empty"."""
    script = f"{LIBRARY}\n{_SET_UP}\n{_CONTENTS[contents]}\nchown -R 1000:1000 {WORK} {ORIGIN}"
    parent = images.image("busybox")
    name = f"agentstated-test-differential-{hashlib.sha256((parent + script).encode()).hexdigest()[:10]}"
    with images.building():
        if docker("image", "inspect", name, check=False).returncode:
            try:
                docker("run", "--name", name, "--network=none", "--user=0", parent, "sh", "-ec", script)
                docker("commit", "--change=USER agent", name, name)
            finally:
                docker("rm", "--force", name, check=False)
    return name


@cache
def _origin():
    return docker("run", "--rm", "--network=none", image("empty"), "tar", "-cC", ORIGIN, ".").stdout


def make_origin(folder):
    with tarfile.open(fileobj=io.BytesIO(_origin())) as tar:
        tar.extractall(folder, numeric_owner=True, filter="fully_trusted")


def clone(origin, folder):
    """A fresh clone on the host, as the agent's user, whose remote is where a container sees it."""
    folder.mkdir()
    os.chown(folder, 1000, 1000)
    agent = {"user": 1000, "group": 1000, "extra_groups": [], "umask": 0o022, "env": {"PATH": os.defpath}}
    subprocess.run(["git", "clone", "-q", "--no-local", origin, folder], check=True, cwd=folder, **agent)
    config = folder / ".git/config"
    config.write_text(config.read_text().replace(str(origin), ORIGIN))
