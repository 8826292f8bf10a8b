"""A container that boots the real systemd, with a Docker engine and a MinIO of its own.

It runs this machine's programs from read-only mounts, and only the units that are copied in here.
Its /proc/sys and /sys stay read-only, and its cgroups are below its own.
"""

import io
import shutil
import sys
import tarfile
from importlib import metadata
from pathlib import Path

from tests.rig.engine import docker
from tests.rig.servers import ACCESS_KEY, SECRET_KEY
from tests.rig.waiting import until

ROOT = Path(__file__).parents[2]
PYTHON = f"/usr/bin/python3.{sys.version_info.minor}"
UNITS = "/etc/systemd/system"
STOCK_UNITS = """
    basic.target exit.target final.target multi-user.target network-online.target shutdown.target
    sockets.target sysinit.target umount.target systemd-exit.service
    containerd.service docker.service docker.socket
"""
BOOT = f"""
for folder in /sys/fs/cgroup /sys/fs/cgroup/*; do mount -o remount,bind,rw $folder || true; done
mount --make-rshared /
export container=docker SYSTEMD_UNIT_PATH={UNITS} SYSTEMD_GENERATOR_PATH=/none
exec /lib/systemd/systemd --unit=multi-user.target
"""
# It stands for the network too: once it has stopped, nothing can be uploaded.
MINIO = f"""
[Unit]
Before=network-online.target
[Service]
Environment=MINIO_ROOT_USER={ACCESS_KEY} MINIO_ROOT_PASSWORD={SECRET_KEY} MINIO_UPDATE=off MINIO_BROWSER=off
ExecStartPre=/bin/mkdir -p /var/lib/minio/agents
ExecStart=/opt/minio server --quiet --address 127.0.0.1:9000 /var/lib/minio
[Install]
WantedBy=network-online.target
"""
# What logind would start for the developer.
USER_MANAGER = """
[Unit]
After=docker.service
[Service]
Type=notify
User=developer
Delegate=yes
RuntimeDirectory=user/1500
Environment=XDG_RUNTIME_DIR=/run/user/1500
ExecStart=/lib/systemd/systemd --user
"""
LOGGING = "[Service]\nStandardOutput=append:/var/log/%N\nStandardError=inherit\n"
# The libraries are already there, so pip has only the package itself to build. To pip, 0 turns isolation off.
OFFLINE_PIP = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0"}


def _skeleton():
    driver = docker("info", "--format", "{{.Driver}}").stdout.decode().strip()
    files = {
        "etc/passwd": "root:x:0:0::/root:/bin/sh\ndeveloper:x:1500:1500::/home/developer:/bin/sh\n",
        "etc/group": "root:x:0:\ndocker:x:999:developer\ndeveloper:x:1500:\n",
        "etc/machine-id": "0123456789abcdef" * 2 + "\n",
        "etc/docker/daemon.json": f'{{"storage-driver": "{driver}", "bridge": "none", "iptables": false}}',
        f"{UNITS[1:]}/minio.service": MINIO,
        f"{UNITS[1:]}/developer.service": USER_MANAGER,
        f"{UNITS[1:]}/service.d/log.conf": LOGGING,
        **{f"{UNITS[1:]}/{u}": Path("/lib/systemd/system", u).read_text() for u in STOCK_UNITS.split()},
    }
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:

        def add(name, data=b"", **details):
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            for key, value in details.items():
                setattr(entry, key, value)
            tar.addfile(entry, io.BytesIO(data))

        for name in ("root", "var/log", "var/tmp", "tmp", "home/developer"):
            add(
                name,
                type=tarfile.DIRTYPE,
                mode=0o1777 if "tmp" in name else 0o755,
                uid=1500 * ("home" in name),
            )
        for name in ("bin", "sbin", "lib", "lib64"):
            add(name, type=tarfile.SYMTYPE, linkname=f"usr/{name}")
        add("var/run", type=tarfile.SYMTYPE, linkname="/run")
        for name, text in files.items():
            add(name, text.encode())
    return packed.getvalue()


class Machine:
    def __init__(self, containers, *flags):
        self._image = docker("import", "-", input=_skeleton()).stdout.decode().strip()
        mounts = {
            "/usr": "/usr",
            metadata.distribution("hatchling").locate_file(""): "/opt/libraries",
            **{
                ROOT / name: f"/opt/source/{name}"
                for name in ("agentstated", "deploy", "pyproject.toml", "README.md")
            },
            shutil.which("minio"): "/opt/minio",
        }
        self.box = containers.run(
            *(f"--volume={source}:{target}:ro" for source, target in mounts.items()),
            *(f"--cap-add={name}" for name in ("SYS_ADMIN", "NET_ADMIN", "SYS_PTRACE")),
            *(
                "--security-opt=seccomp=unconfined",
                "--security-opt=apparmor=unconfined",
                "--cgroupns=private",
            ),
            *["--device=/dev/fuse"] * Path("/dev/fuse").exists(),
            *(
                "--tmpfs=/run:exec,mode=755",
                "--mount=type=volume,target=/usr/local,volume-nocopy",
                "--volume=/var/lib",
                *flags,
            ),
            image=self._image,
            env={"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "AWS_EC2_METADATA_DISABLED": "true"},
            command=["sh", "-ec", BOOT],
        )
        self._await_boot()
        self.sh("systemctl enable --now minio docker.socket docker")

    def sh(self, script, *args, **options):
        return self.box.sh(script, *args, **options).strip()

    def holds(self, script):
        return self.box.exec("sh", "-ec", script, check=False).returncode == 0

    def install(self, venv, *flags, user=None, env=()):
        """Run deploy/install, with the libraries that are already here."""
        packages = f"{venv}/lib/{Path(PYTHON).name}/site-packages"
        self.box.write(f"{packages}/libraries.pth", "/opt/libraries\n", user=user)
        env = {"PYTHON": PYTHON, **OFFLINE_PIP, **dict(env)}
        self.box.exec("/opt/source/deploy/install", *flags, user=user, env=env)

    def load(self, image):
        self.box.exec("docker", "load", input=docker("save", image).stdout)

    def property(self, unit, name):
        return self.sh(f"systemctl show --value --property {name} {unit}")

    def shut_down(self):
        self.box.exec("systemctl", "--no-block", "start", "exit.target", check=False)
        self.box.wait()

    def boot(self):
        self.box.start()
        self._await_boot()

    def remove(self):
        self.box.remove()
        docker("rmi", self._image, check=False)

    def _await_boot(self):
        until(lambda: self.holds("systemctl is-active multi-user.target"), 60, "systemd to boot")
