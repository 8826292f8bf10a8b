"""What a test needs from the machine. A missing part skips the test, except in CI, where it fails."""

import os
import shutil

import pytest

from tests.rig import engine


def unavailable(reason):
    pytest.skip(reason)


def require(tool):
    """The path of a program."""
    return shutil.which(tool) or unavailable(f"{tool} is not installed")


def require_root():
    if os.geteuid() != 0:
        unavailable("this test needs root")


def require_engine(kind):
    """What it takes to start a private engine of this kind."""
    if reason := engine.lacking(kind):
        unavailable(f"no private engine can be started: {reason}")
