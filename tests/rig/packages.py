"""Debian's engines, unpacked into a cache. Nothing is installed."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

PACKAGES = ("docker.io", "rootlesskit", "uidmap", "podman", "crun", "catatonit")
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
DEFAULT_CACHE = Path(__file__).parents[2] / ".tools/engines"


def unpacked(suite=None):
    """The tree for a suite, by default that in RIG_SUITE. The first call on a machine downloads it."""
    suite = suite or os.environ.get("RIG_SUITE", "trixie")
    cache = Path(os.environ.get("RIG_CACHE", DEFAULT_CACHE)).resolve()
    cache.mkdir(parents=True, exist_ok=True)
    tree = cache / suite
    with open(cache / f"{suite}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not tree.exists():
            work = cache / f"{suite}.partial"
            shutil.rmtree(work, ignore_errors=True)
            for package in _download(suite, work):
                subprocess.run(["dpkg-deb", "--extract", package, work / "tree"], check=True)
            (work / "tree").rename(tree)
            shutil.rmtree(work)
    return tree


def _download(suite, work):
    """apt is told that nothing is installed, so it fetches every library that the engines load."""
    for folder in ("lists/partial", "archives/partial", "sources.d"):
        (work / folder).mkdir(parents=True)
    (work / "status").touch()
    (work / "sources").write_text(f"deb [signed-by={KEYRING} target=Packages] {_mirror()} {suite} main\n")
    options = {
        "Dir::Etc::SourceList": work / "sources",
        "Dir::Etc::SourceParts": work / "sources.d",
        "Dir::Cache": work,
        "Dir::State": work,
        "Dir::State::status": work / "status",
        "APT::Sandbox::User": "root",
    }
    apt = ["apt-get", "-qq", *(f"--option={name}={value}" for name, value in options.items())]
    subprocess.run([*apt, "update", "--error-on=any"], check=True)
    install = ["install", "--yes", "--download-only", "--no-install-recommends", *PACKAGES]
    subprocess.run([*apt, *install], check=True, stdout=subprocess.DEVNULL)
    return sorted(work.glob("archives/*.deb"))


def _mirror():
    """The mirror that this machine uses, or else Debian's own."""
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirrors = subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    return mirrors[0] if mirrors else "http://deb.debian.org/debian/"
