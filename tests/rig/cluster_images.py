"""The images that the cluster runs, as archives for `ctr images import`, made of this machine's own files."""

import hashlib
import importlib.metadata
import io
import json
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from tests.rig import images
from tests.rig.host import PROJECT
from tests.rig.node import PAUSE_IMAGE

AGENT_IMAGE, PRODUCT_IMAGE = "localhost/agent:1", "localhost/agentstated:1"
_SITE = "/opt/site"
_UNUSED = re.compile(
    r"/(site-packages|dist-packages|test|idlelib|tkinter|ensurepip|config-[^/]*)/|\.opt-.\.pyc$"
    r"|^/botocore/data/(?!s3/|sts/)[^/]+/"
)


def write_all(folder, packages):
    """Returns the archives' paths."""

    def pause(layer):
        layer.copy(packages / "usr/bin/catatonit", "/pause")

    def agent(layer):
        images.fill(layer, "busybox")

    search = "PATH=/usr/local/bin:/bin"
    return [
        _write(folder, PAUSE_IMAGE, pause, Entrypoint=["/pause", "-P"]),
        _write(folder, AGENT_IMAGE, agent, Env=[search], User="1000:1000", WorkingDir=images.WORKDIR),
        _write(folder, PRODUCT_IMAGE, _product, Env=[search], Entrypoint=["agentstated"], Cmd=["daemon"]),
    ]


def _write(folder, name, fill, **config):
    path = Path(folder, name.partition("/")[2] + ".tar")
    with tempfile.NamedTemporaryFile() as packed, tarfile.open(path, "w") as archive:
        with tarfile.open(fileobj=packed, mode="w") as tar:
            fill(images.Layer(tar))
        packed.seek(0)
        layers = {
            "type": "layers",
            "diff_ids": [f"sha256:{hashlib.file_digest(packed, 'sha256').hexdigest()}"],
        }
        machine = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
        archive.add(packed.name, "layer.tar")
        for member, content in {
            "config.json": {"architecture": machine, "os": "linux", "config": config, "rootfs": layers},
            "manifest.json": [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}],
        }.items():
            entry, data = tarfile.TarInfo(member), json.dumps(content).encode()
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


def _product(layer):
    """This Python, with the checkout and what that depends on."""
    images.fill(layer, "busybox")
    python, library = os.path.realpath(sys.executable), Path(sysconfig.get_path("stdlib"))
    subprocess.run([python, "-m", "compileall", "-q", PROJECT / "agentstated"], check=True)
    files = {python: python} | {f"{library}{name}": f"{library}{name}" for name in _files_in(library)}
    package = PROJECT / "agentstated"
    files |= {f"{_SITE}/agentstated{name}": f"{package}{name}" for name in _files_in(package)}
    for distribution in _dependencies():
        wanted = (f for f in distribution.files if f.parts[0] != ".." and not _UNUSED.search(f"/{f}"))
        files |= {f"{_SITE}/{file}": str(file.locate()) for file in wanted if file.locate().exists()}
    binaries = [source for source in files.values() if source.endswith(".so") or source == python]
    needed = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=False).stdout
    files |= {path: path for path in re.findall(r"(/\S+) \(0x", needed) if "/../" not in path}
    for path, source in files.items():
        # Compiled files hold for sources of the same time only.
        layer.add(path, data=Path(source).read_bytes(), mtime=int(os.stat(source).st_mtime))
    script = f'#!/bin/sh\nPYTHONPATH={_SITE} exec {python} -m agentstated "$@"\n'
    layer.add("/usr/local/bin/agentstated", data=script.encode())


def _files_in(folder):
    names = (str(path).removeprefix(str(folder)) for path in folder.rglob("*") if path.is_file())
    return [name for name in names if not _UNUSED.search(name)]


def _dependencies():
    pending, found = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"], {}
    while pending:
        wanted = Requirement(pending.pop())
        if wanted.name not in found and (not wanted.marker or wanted.marker.evaluate({"extra": ""})):
            found[wanted.name] = importlib.metadata.distribution(wanted.name)
            pending += found[wanted.name].requires or ()
    return found.values()
