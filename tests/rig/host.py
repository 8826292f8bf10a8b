"""A private host for one engine: its own mounts, network and cgroup v2 tree, with the machine's processes.

As a program, this module is the host's supervisor. It removes the host when its standard input closes,
so nothing is left behind even if the tests are killed.
"""

import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

USER, UID = "rig", 4242
SUBORDINATE_IDS = "200000:65536"
NAMESPACES = ("--mount", "--net", "--ipc", "--uts", "--cgroup")
PATH = "/usr/sbin:/usr/bin"
PROJECT = Path(__file__).parents[2]


class Host:
    def __init__(self, packages=None, *, for_user=False):
        """`packages` is a tree to lay over /usr. With `for_user`, USER can run the product."""
        # The path is short because it holds sockets.
        self.folder = Path(tempfile.mkdtemp(prefix="engine-", dir="/tmp"))
        self.folder.chmod(0o755)
        self.home = self.folder / "home"
        self._cgroup = _own_cgroup() / self.folder.name
        wanted = [sys.base_prefix, sys.prefix, PROJECT / "agentstated", *sys.path] if for_user else []
        readable = sorted({os.path.realpath(path) for path in wanted if os.path.isdir(path)})
        self._supervisor = subprocess.Popen(
            [
                sys.executable,
                "-I",
                __file__,
                "supervise",
                self.folder,
                self._cgroup,
                packages or "",
                *readable,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": PATH},
            start_new_session=True,
        )
        self.pid = int(self._supervisor.stdout.readline() or 0)
        if not self.pid:
            self.close()
            raise AssertionError("a private host could not be set up; the cause is on stderr")

    def prefix(self, *, as_user=False):
        """What to put before a command so that it runs on this host, with its pid unchanged."""
        enter = (
            f'echo $$ > "$0" && exec nsenter --target {self.pid} {" ".join(NAMESPACES)} --wdns="$PWD" "$@"'
        )
        words = ["sh", "-c", enter, f"{self._cgroup}/main/cgroup.procs"]
        if as_user:
            words += ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups", "env"]
            words += [f"HOME={self.home}", f"USER={USER}", f"XDG_RUNTIME_DIR=/run/user/{UID}"]
            words += [f"DOCKER_CONFIG={self.home}/.docker"]
        return words

    def path(self, inside):
        """Where a path of this host can be reached from outside it."""
        return Path(f"/proc/{self.pid}/root{inside}")

    def write(self, inside, text):
        self.path(inside).parent.mkdir(parents=True, exist_ok=True)
        self.path(inside).write_text(text)

    def close(self):
        """End every process that runs on it, and delete its files."""
        self._supervisor.communicate()


def _own_cgroup():
    """The host's cgroup lies below the caller's, so that the caller's limits apply to it."""
    mounted = _output("findmnt", "--noheadings", "--first-only", "--output=TARGET", "--types=cgroup2")
    return Path(mounted[0] + Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())


def _output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()


def _supervise(folder, cgroup, *rest):
    cgroup = Path(cgroup)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        cgroup.mkdir()
        first = subprocess.Popen(
            ["unshare", *NAMESPACES, sys.executable, "-I", __file__, "set-up", folder, *rest],
            stdin=subprocess.DEVNULL,
            preexec_fn=lambda: (cgroup / "cgroup.procs").write_text("0"),
        )
        # The caller reads to the end of the output if the set-up fails.
        os.close(1)
        sys.stdin.read()
        first.kill()
        first.wait()
    finally:
        if cgroup.exists():
            (cgroup / "cgroup.kill").write_text("1")
            while "populated 1" in (cgroup / "cgroup.events").read_text():
                time.sleep(0.02)
            for group, _, _ in os.walk(cgroup, topdown=False):
                os.rmdir(group)
        shutil.rmtree(folder)


def _set_up(folder, packages, *readable):
    """Runs in the new namespaces, and then keeps them in being."""
    folder = Path(folder)
    # Our copies of another engine's mounts would keep it from removing its containers.
    for target in reversed(_output("findmnt", "--noheadings", "--list", "--output=TARGET")):
        if target.startswith(("/var/lib/", "/run/", "/sys/fs/cgroup")):
            _output("umount", "--lazy", "--no-mtab", target)
    _mount("/sys/fs/cgroup", "--types=cgroup2", "cgroup2")
    # A cgroup that has children may not also have processes.
    Path("/sys/fs/cgroup/main").mkdir()
    Path("/sys/fs/cgroup/main/cgroup.procs").write_text("0")
    _output("ip", "link", "set", "lo", "up")

    for name, lower in (
        ("usr", f"{packages}/usr:/usr" if packages else "/usr"),
        ("etc", "/etc"),
        ("opt", "/opt"),
    ):
        upper, work = _made(folder / name), _made(folder / f"{name}.work")
        _mount(
            f"/{name}", "--types=overlay", f"--options=lowerdir={lower},upperdir={upper},workdir={work}", name
        )
    _mount("/var/lib", "--bind", _made(folder / "lib"))
    for target, mode in (("/run", "755"), ("/var/cache", "755"), ("/dev/shm", "1777")):
        _mount(target, "--types=tmpfs", f"--options=mode={mode}", "tmpfs")

    _add_user(folder / "home")
    _make_reachable([Path(path) for path in readable])
    print(os.getpid(), flush=True)
    os.execvp("sleep", ["sleep", "infinity"])


def _add_user(home):
    for name, line in (("passwd", f"{USER}:x:{UID}:{UID}::{home}:/bin/sh"), ("group", f"{USER}:x:{UID}:")):
        with open(f"/etc/{name}", "a") as file:
            print(line, file=file)
    for name in ("subuid", "subgid"):
        Path("/etc", name).write_text(f"{USER}:{SUBORDINATE_IDS}\n")
    for path in (_made(home), _made(Path(f"/run/user/{UID}"))):
        os.chown(path, UID, UID)
    _output("chown", "--recursive", f"{UID}:{UID}", "/sys/fs/cgroup")


def _make_reachable(folders):
    """Python may lie in a folder that others cannot enter, such as /root.

    On this host alone, such a folder is replaced by an open one that holds nothing but what was asked for.
    """
    handles = {folder: os.open(folder, os.O_PATH) for folder in folders if not _is_closed(folder)}
    for folder, handle in handles.items():
        if closed := next(filter(_is_closed, reversed(folder.parents)), None):
            _mount(closed, "--types=tmpfs", "--options=mode=755", "tmpfs")
        if not folder.exists():
            _mount(_made(folder), "--no-canonicalize", "--bind", f"/proc/{os.getpid()}/fd/{handle}")


def _is_closed(folder):
    return folder.exists() and not folder.stat().st_mode & stat.S_IXOTH


def _made(folder):
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _mount(target, *args):
    _output("mount", "--no-mtab", *args, target)


if __name__ == "__main__":
    os.umask(0o022)
    {"supervise": _supervise, "set-up": _set_up}[sys.argv[1]](*sys.argv[2:])
