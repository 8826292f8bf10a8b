"""From what NRI says of a pod and its container to labels, a workspace and mounts. No I/O."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from agentstated.runtimes import labels
from agentstated.runtimes.container import Mount, Workspace, environment
from agentstated.settings import DAY

# Which of a pod's containers is the agent's.
CONTAINER = labels.PREFIX + "container"
_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
_EMPTY_DIR = re.compile(r"/volumes/kubernetes\.io~empty-dir/[^/]+\Z")
_CLAIM = re.compile(r"/volumes/kubernetes\.io~(?!secret|configmap|projected|downward-api)|/volume-subpaths/")
# A controller names a pod after its owner, cut to 58 characters, and adds this many random ones.
_RANDOM = 5
# A CronJob's Job is named after the minute for which it was scheduled.
_SCHEDULED = re.compile(r"(.+)-([0-9]{8})")
_SCHEDULED_WITHIN = 30 * DAY


@dataclass(frozen=True)
class Pod:
    uid: str
    namespace: str
    name: str
    # Its labels and its annotations. An annotation wins.
    labels: Mapping[str, str]
    runtime: str = ""

    @property
    def named_container(self) -> str | None:
        return self.labels.get(CONTAINER) or self.labels.get(_DEFAULT_CONTAINER)


@dataclass(frozen=True)
class PodContainer:
    id: str
    name: str
    pod: Pod
    pid: int
    image: str
    # An earlier container of this name has run in the pod, and has used its volumes.
    is_restart: bool
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)
    mounts: tuple[Mount, ...]

    @property
    def title(self) -> str:
        return f"{self.pod.namespace}/{self.pod.name}/{self.name}"

    def own_labels(self, *, is_main: bool = True) -> dict[str, str]:
        """Only a pod's main container is restored. No image has a say in these."""
        ours = {
            name: value for name, value in self.pod.labels.items() if name not in (CONTAINER, labels.RUNNER)
        }
        return ours if is_main else {k: v for k, v in ours.items() if k not in _RESTORING}

    def own_mounts(self, *, is_main: bool) -> tuple[Mount, ...]:
        """The sessions in a pod's emptyDirs are its main container's, unless another runs them."""
        return self.mounts if is_main else tuple(replace(mount, shared=True) for mount in self.mounts)


_RESTORING = (labels.RESTORE, *labels.RESTORE_CHOICES)


def pod_container(pod: Any, container: Any) -> PodContainer:
    """From NRI's two messages."""
    text, notes = os.fsdecode, _mapping(container.annotations)
    mounts = {mount.path: mount for mount in map(_mount, container.mounts) if mount}
    given = _mapping(pod.labels) | _mapping(pod.annotations)
    return PodContainer(
        id=text(container.id),
        name=text(container.name),
        pod=Pod(text(pod.uid), text(pod.namespace), text(pod.name), given, text(pod.runtime)),
        pid=container.pid,
        image=notes.get("io.kubernetes.cri.image-name", ""),
        is_restart=notes.get("io.kubernetes.container.restartCount", "0") != "0",
        argv=tuple(map(text, container.args)),
        env=environment(map(text, container.env)),
        mounts=tuple(mounts[path] for path in sorted(mounts)),
    )


def _mapping(pairs: Iterable[Any]) -> dict[str, str]:
    return {pair.key.decode(errors="replace"): pair.value.decode(errors="replace") for pair in pairs}


def _mount(mount: Any) -> Mount | None:
    """The kubelet passes every volume as a bind mount, whose source tells its kind."""
    path, source = posixpath.normpath(os.fsdecode(mount.destination)), os.fsdecode(mount.source)
    writable = b"ro" not in mount.options
    if mount.type != b"bind":
        return Mount(path, "tmpfs", writable=writable) if mount.type == b"tmpfs" else None
    if _EMPTY_DIR.search(source):
        return Mount(path, "volume", source, writable)
    return Mount(path, "volume" if _CLAIM.search(source) else "bind", source, writable, shared=True)


def workspace_of(pod: Pod, now: float) -> Workspace:
    """It begins with the pod's namespace, which holds no slash. So no pod can name another namespace's."""
    return Workspace(f"{pod.namespace}/{pod.labels.get(labels.WORKSPACE) or _owner(pod, now)}", "pod")


def _owner(pod: Pod, now: float) -> str:
    """By the labels that controllers set, so that it needs no answer from the API server."""
    given, stem = pod.labels, pod.name[:-_RANDOM]
    if job := given.get("batch.kubernetes.io/job-name"):
        timed = _SCHEDULED.fullmatch(job)
        is_scheduled = timed and abs(now - int(timed[2]) * 60) < _SCHEDULED_WITHIN
        owner = f"cronjob/{timed[1]}" if timed and is_scheduled else f"job/{job}"
        index = given.get("batch.kubernetes.io/job-completion-index")
        return f"{owner}/{index}" if index else owner
    if "statefulset.kubernetes.io/pod-name" in given:
        return f"statefulset/{pod.name}"
    if revision := given.get("pod-template-hash"):
        ending = f"-{revision}-"
        kept = next(ending[:n] for n in range(len(ending), -1, -1) if stem.endswith(ending[:n]))
        return f"deployment/{stem.removesuffix(kept)}"
    return f"pod/{pod.name}"
