"""A Kubernetes node with its control plane, in namespaces of its own. `Cluster` runs this as a program.

It takes everything away when its standard input closes, so nothing is left even if the tests are killed.
The kubelet needs cgroup controllers, which this gets from a machine that mounts them as cgroup v1.
"""

import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

ADDRESS, SERVICE_ADDRESS, POD_RANGE = "10.77.0.1", "10.78.0.1", "10.79.0.0/16"
NAME = "node"
PAUSE_IMAGE = "localhost/pause:1"
CGROUPS = Path("/sys/fs/cgroup")
# The kubelet would set these for the whole machine. It is shown files that already have its values.
KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def hierarchies():
    """By the controllers of each cgroup v1 hierarchy: where it is mounted, and this process's path in it."""
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and (mount := CGROUPS / controllers.removeprefix("name=")).is_dir():
            found[controllers] = mount, path.lstrip("/")
    return found


def _supervise(folder, *rest):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # They lie below the caller's cgroups, so that the caller's limits apply.
    groups = [mount / path / Path(folder).name for mount, path in hierarchies().values()]
    try:
        for group in groups:
            group.mkdir()
            for inherited in filter(lambda name: (group / name).exists(), ("cpuset.cpus", "cpuset.mems")):
                (group / inherited).write_text((group.parent / inherited).read_text())
        namespaces = ["--mount", "--net", "--ipc", "--uts", "--cgroup", "--pid", "--mount-proc"]
        node = subprocess.Popen(
            ["unshare", *namespaces, "--kill-child", sys.executable, "-I", __file__, "boot", folder, *rest],
            stdin=subprocess.DEVNULL,
            preexec_fn=lambda: [(group / "cgroup.procs").write_text("0") for group in groups],
        )
        os.close(1)
        sys.stdin.read()
        # The end of a pid namespace's first process is the end of all in it.
        node.kill()
        node.wait()
    finally:
        for group in groups:
            for inner, _, _ in os.walk(group, topdown=False):
                while Path(inner, "tasks").read_text():
                    time.sleep(0.02)
                os.rmdir(inner)
        shutil.rmtree(folder)


def _boot(folder, packages, programs):
    os.chdir(folder)
    os.environ["PATH"] = f"{programs}/bin:/usr/sbin:/usr/bin"
    socket.sethostname(NAME)
    _mount_filesystems(packages)
    _run("ip", "link", "set", "lo", "up")
    # With no kube-proxy, the API server has its service's address for itself.
    for address in (ADDRESS, SERVICE_ADDRESS):
        _run("ip", "address", "add", f"{address}/32", "dev", "lo")
    _run("ip", "route", "add", "default", "dev", "lo")
    _write_settings(Path(folder), programs)
    for name, arguments in _services().items():
        with open(f"{name}.log", "wb") as log:
            # Some exit if the API server is not up yet.
            loop = ["sh", "-c", 'while :; do "$@"; sleep 0.5; done', "sh", name, *arguments.split()]
            subprocess.Popen(loop, stdout=log, stderr=log)
    print("booted", flush=True)
    while True:
        os.wait()


def _mount_filesystems(packages):
    wanted = hierarchies()
    # Our copies of another engine's mounts would keep it from removing its containers.
    for target in reversed(_run("findmnt", "--noheadings", "--list", "--output=TARGET").splitlines()):
        if target.startswith(("/var/lib/", "/run/", str(CGROUPS))):
            _run("umount", "--lazy", "--no-mtab", target)
    for target in (CGROUPS, "/run", "/var/log", "/opt"):
        _run("mount", "--no-mtab", "--types=tmpfs", "--options=mode=755", "tmpfs", target)
    for controllers, (mount, _) in wanted.items():
        mount.mkdir()
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        _run("mount", "--no-mtab", "--types=cgroup", f"--options={options}", "cgroup", mount)
    for name in ("lib", "etc", "etc.work"):
        os.mkdir(name)
    _run("mount", "--bind", "lib", "/var/lib")
    _run("mount", "--types=overlay", "--options=lowerdir=/etc,upperdir=etc,workdir=etc.work", "etc", "/etc")
    _run("mount", "--types=overlay", f"--options=lowerdir={packages}/usr:/usr", "usr", "/usr")
    for name, value in KERNEL_SETTINGS.items():
        (stand_in := Path("/run", name.replace("/", "."))).write_text(f"{value}\n")
        _run("mount", "--bind", stand_in, f"/proc/sys/{name}")
    _run("mount", "--make-rshared", "/")


def _write_settings(folder, programs):
    addresses = {"type": "host-local", "subnet": POD_RANGE, "routes": [{"dst": "0.0.0.0/0"}]}
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]}
    Path("cni").mkdir()
    Path("cni/pods.conflist").write_text(json.dumps(network))
    Path("containerd.toml").write_text(f"""\
version = 2
plugins."io.containerd.nri.v1.nri".disable = false

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
disable_apparmor = true
restrict_oom_score_adj = true
cni.bin_dir = "{programs}/lib/cni"
cni.conf_dir = "{folder}/cni"
""")
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": "cgroupfs",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        # The machine's disk and memory are not the node's to manage.
        "evictionHard": {"memory.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "oomScoreAdj": 0,
        "protectKernelDefaults": True,
        "resolvConf": "",
        "volumePluginDir": "/run/plugins",
    }
    Path("kubelet.json").write_text(json.dumps(kubelet))


def _services():
    client = "--kubeconfig=kubeconfig --leader-elect=false"
    return {
        "containerd": "--config=containerd.toml",
        "etcd": "--data-dir=/run/etcd",
        # The watch cache needs a newer etcd.
        "kube-apiserver": f"""
            --etcd-servers=http://127.0.0.1:2379 --watch-cache=false
            --advertise-address={ADDRESS} --secure-port=443 --service-cluster-ip-range={SERVICE_ADDRESS}/24
            --tls-cert-file=cert --tls-private-key-file=key --token-auth-file=tokens --authorization-mode=RBAC
            --service-account-issuer=rig --service-account-key-file=cert
            --service-account-signing-key-file=key
            --kubelet-preferred-address-types=InternalIP
        """,
        "kube-controller-manager": f"{client} --root-ca-file=cert --flex-volume-plugin-dir=/run/plugins",
        "kube-scheduler": client,
        "kubelet": f"--kubeconfig=kubeconfig --config=kubelet.json --node-ip={ADDRESS}",
    }


def _run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


if __name__ == "__main__":
    os.umask(0o022)
    {"supervise": _supervise, "boot": _boot}[sys.argv[1]](*sys.argv[2:])
