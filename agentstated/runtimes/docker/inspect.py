"""From Docker's answer to `inspect` to a `Container`."""

import posixpath
import re
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any

from agentstated.runtimes import workspace
from agentstated.runtimes.container import Container, Mount, State, environment

Json = Mapping[str, Any]


def nanoseconds(text: str | None) -> int:
    """An RFC 3339 time. Docker writes "never" as the year 1, which gives 0."""
    found = re.fullmatch(r"(.{19})(?:\.(\d{1,9}))?(.+)", text or "")
    if not found or found[1] < "1970":
        return 0
    return int(datetime.fromisoformat(found[1] + found[3]).timestamp()) * 10**9 + int(f"{found[2] or '':0<9}")


def state_of(status: str) -> State:
    match status:
        case "created" | "running" | "paused":
            return status
        # Podman's words.
        case "configured" | "initialized":
            return "created"
        case "stopping":
            return "running"
    return "stopped"


def _unseeded(host: Json) -> set[str]:
    """The mount points of the volumes with `nocopy`, given by --mount or by --volume."""
    paths = [m["Target"] for m in host.get("Mounts") or () if (m.get("VolumeOptions") or {}).get("NoCopy")]
    for *_, path, options in (bind.split(":") for bind in host.get("Binds") or () if ":" in bind):
        if "nocopy" in options.split(","):
            paths.append(path)
    return set(map(posixpath.normpath, paths))


def _layers(found: Json) -> tuple[str, ...]:
    lower = ((found.get("GraphDriver") or {}).get("Data") or {}).get("LowerDir", "")
    return tuple(filter(None, lower.split(":")))


def _mounts(found: Json, shared_volumes: Collection[str]) -> tuple[Mount, ...]:
    mounts, unseeded = {}, _unseeded(found["HostConfig"])
    for entry in found.get("Mounts") or ():
        path, writable = posixpath.normpath(entry["Destination"]), entry.get("RW", True)
        source = entry.get("Source", "")
        if entry["Type"] == "tmpfs":
            mounts[path] = Mount(path, "tmpfs", writable=writable)
        elif entry["Type"] == "volume":
            shared = entry["Name"] in shared_volumes or entry.get("Driver", "local") not in ("local", "")
            seeded = path not in unseeded
            mounts[path] = Mount(path, "volume", entry["Name"], writable, shared, seeded, source)
        else:
            mounts[path] = Mount(path, "bind", source, writable, shared=True, host_folder=source)
    for target, options in (found["HostConfig"].get("Tmpfs") or {}).items():
        path = posixpath.normpath(target)
        words = options.split(",")
        mounts[path] = Mount(path, "tmpfs", writable="ro" not in words, seeded="tmpcopyup" in words)
    return tuple(mounts[path] for path in sorted(mounts))


def describe(found: Json, image: Json | None, shared_volumes: Collection[str], host_id: str) -> Container:
    """`image` is the image's config, or None if it is gone."""
    config, host, state = found["Config"], found["HostConfig"], found["State"]
    name, env, labels = found["Name"].lstrip("/"), environment(config.get("Env")), config.get("Labels") or {}
    own_labels = workspace.own_labels(labels, None if image is None else image.get("Labels") or {})
    own_env = workspace.own_values(env, None if image is None else environment(image.get("Env")))
    return Container(
        id=found["Id"],
        name=name,
        workspace=workspace.workspace_of(name, own_labels, own_env, host_id),
        image=config.get("Image", ""),
        state=state_of(state["Status"]),
        pid=state.get("Pid", 0),
        user=config.get("User", ""),
        workdir=posixpath.normpath(config.get("WorkingDir") or "/"),
        argv=(found.get("Path", ""), *(found.get("Args") or ())),
        env=env,
        labels=own_labels,
        mounts=_mounts(found, shared_volumes),
        created_ns=nanoseconds(found["Created"]),
        started_ns=nanoseconds(state.get("StartedAt")),
        finished_ns=nanoseconds(state.get("FinishedAt")),
        auto_remove=host.get("AutoRemove", False),
        read_only=host.get("ReadonlyRootfs", False),
        runtime=host.get("Runtime", ""),
        image_id=found["Image"],
        layers=_layers(found),
        ignored=(*workspace.ignored(labels, own_labels), *workspace.ignored(env, own_env)),
    )
