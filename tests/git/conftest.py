import subprocess

import pytest

from agentstated.fs.local import LocalFilesystem
from agentstated.git.checkout import Checkout


@pytest.fixture
def sh(require, tmp_path):
    """Runs a script beside `origin`, which has one commit, and its clone `repo`."""
    require("git")

    def sh(script):
        return subprocess.run(
            ["sh", "-ec", script], cwd=tmp_path, check=True, capture_output=True, text=True
        ).stdout

    sh(
        """git config --global user.name A; git config --global user.email a@example.com
        git init -qb main origin; cd origin; seq 999 > a; git add a; git commit -qm one; git gc -q; cd ..
        git clone -q --no-local origin repo"""
    )
    return sh


@pytest.fixture
def fs():
    with LocalFilesystem.of_folder("/") as fs:
        yield fs


@pytest.fixture
def find(fs, tmp_path):
    return lambda name, **options: Checkout.find(fs, str(tmp_path / name), **options)
