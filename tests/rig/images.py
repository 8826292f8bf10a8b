"""Small images made of this machine's own programs, so that no registry is needed."""

import fcntl
import hashlib
import io
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePosixPath

from tests.rig.engine import docker

WORKDIR = "/workspaces/demo"
HOME = "/home/agent"
USERS = {"root": (0, "/root"), "agent": (1000, HOME), "other": (1001, "/home/other")}
# The only program in the bare image, where nothing would look for it.
ODD_BUSYBOX = "/opt/odd/busybox"
# As a container's first process, `sleep` alone would ignore `docker stop`.
IDLE = "trap 'exit 0' TERM; sleep 2147483647 & wait"

GNU_PROGRAMS = """
    base64 basename cat chmod chown cp cut dash date dd dirname du echo env false find grep head id ln ls
    md5sum mkdir mkfifo mknod mktemp mv od printf readlink realpath rm rmdir sed seq sha256sum sleep sort
    stat sync tail tar tee test timeout touch tr true truncate uname uniq wc xargs yes
"""
# The Claude CLI loads these, and none of the copied programs need do.
GLIBC_PARTS = ("libm.so.6", "libdl.so.2", "librt.so.1", "libpthread.so.0")


class Layer:
    def __init__(self, tar):
        self._tar = tar
        self._seen = {"/"}

    def add(self, path, kind=tarfile.REGTYPE, data=b"", mode=0o755, owner=0, target="", mtime=1_700_000_000):
        if path in self._seen:
            return
        self.add(str(PurePosixPath(path).parent), tarfile.DIRTYPE)
        self._seen.add(path)
        entry = tarfile.TarInfo(path[1:])
        entry.type, entry.size, entry.mode, entry.linkname = kind, len(data), mode, target
        entry.uid = entry.gid = owner
        entry.mtime = mtime
        self._tar.addfile(entry, io.BytesIO(data))

    def copy(self, source, path):
        self.add(path, data=Path(source).read_bytes())

    def link(self, path, target):
        self.add(path, tarfile.SYMTYPE, target=target)

    def program(self, name):
        # The system's own comes first: an earlier one on PATH may be a wrapper script.
        source = shutil.which(name, path=os.defpath) or shutil.which(name)
        self.copy(source, f"/bin/{name}")
        for library in re.findall(r"(/\S+) \(0x", _output("ldd", source)):
            self.copy(library, library)
            if library.endswith("/libc.so.6"):
                for part in GLIBC_PARTS:
                    sibling = library.replace("libc.so.6", part)
                    self.copy(sibling, sibling)


def _output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _skeleton(layer):
    layer.add("/tmp", tarfile.DIRTYPE, mode=0o1777)
    layer.add("/usr/local/bin", tarfile.DIRTYPE)
    layer.add(WORKDIR, tarfile.DIRTYPE, owner=1000)
    for uid, home in USERS.values():
        layer.add(home, tarfile.DIRTYPE, owner=uid)
    passwd = "".join(f"{name}:x:{uid}:{uid}::{home}:/bin/sh\n" for name, (uid, home) in USERS.items())
    groups = "".join(f"{name}:x:{uid}:\n" for name, (uid, _) in USERS.items())
    layer.add("/etc/passwd", data=passwd.encode(), mode=0o644)
    layer.add("/etc/group", data=groups.encode(), mode=0o644)


def _busybox(layer):
    layer.program("bash")
    layer.program("git")
    layer.copy(shutil.which("busybox"), "/bin/busybox")
    for applet in _output("busybox", "--list").split():
        layer.link(f"/bin/{applet}", "busybox")
    layer.link("/usr/bin/env", "/bin/env")


def _gnu(layer):
    for name in GNU_PROGRAMS.split():
        layer.program(name)
    layer.link("/bin/sh", "dash")
    layer.link("/usr/bin/env", "/bin/env")


def _bare(layer):
    layer.copy(shutil.which("busybox"), ODD_BUSYBOX)


RECIPES = {"busybox": _busybox, "gnu": _gnu, "bare": _bare}


def fill(layer, kind):
    _skeleton(layer)
    RECIPES[kind](layer)


def shell_of(tag):
    return [ODD_BUSYBOX, "sh"] if "-bare:" in tag else ["sh"]


@contextmanager
def building():
    """Tests run in several processes, of which one should build an image."""
    with open(Path(tempfile.gettempdir(), f"agentstated-test-images-{os.getuid()}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@cache
def image(kind, host=None):
    """The tag of an image, which is built unless the engine already has it from this recipe."""
    tag = f"agentstated-test-{kind}:{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:10]}"
    with building():
        if docker("image", "inspect", tag, host=host, check=False).returncode:
            packed = io.BytesIO()
            with tarfile.open(fileobj=packed, mode="w") as tar:
                fill(Layer(tar), kind)
            command = ", ".join(f'"{word}"' for word in (*shell_of(tag), "-c", IDLE))
            changes = ("USER agent", f"WORKDIR {WORKDIR}", "ENV PATH=/usr/local/bin:/bin", f"CMD [{command}]")
            flags = (f"--change={change}" for change in changes)
            docker("import", *flags, "-", tag, host=host, input=packed.getvalue())
    return tag
