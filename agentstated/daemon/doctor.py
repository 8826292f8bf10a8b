"""What `doctor` looks at. Nothing here runs a command in a container, or signals one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from agentstated import config
from agentstated.archive import names
from agentstated.archive.codec import Codec
from agentstated.daemon import control
from agentstated.errors import EngineError, Error, Exit, NotFoundError, StoreError
from agentstated.settings import Settings
from agentstated.stores.factory import open_store
from agentstated.stores.store import Store
from agentstated.units import format_size

if TYPE_CHECKING:
    from agentstated.runtimes.base import Runtime
    from agentstated.runtimes.container import Container

INOTIFY = Path("/proc/sys/fs/inotify")
# Below these, a large working directory is polled, or a burst of writes costs a rescan.
_INOTIFY_LEAST = {"max_user_watches": 65_536, "max_user_instances": 128, "max_queued_events": 16_384}
# `prune` clears this folder, so a probe that could not be deleted does not stay for ever.
_PROBES = "clock/"


class Check(Struct, frozen=True):
    name: str
    result: Literal["ok", "warning", "failed"]
    # What was found and, unless it is ok, what to do.
    detail: str
    exit_code: Exit = Exit.OK


def _failed(name: str, error: Error) -> Check:
    return Check(name, "failed", str(error), error.exit_code)


def of_store(settings: Settings) -> Iterator[Check]:
    yield _keys(settings)
    if not settings.store.startswith("s3://"):
        yield _disk("store disk", settings.store, settings.folder.min_free, "folder.min_free")
    try:
        yield _round_trip(open_store(settings))
    except Error as error:
        yield _failed("store", error)


def of_host(settings: Settings) -> Iterator[Check]:
    yield _disk("spool disk", settings.state_dir, settings.spool.min_free, "spool.min_free")
    yield _inotify()
    followed = {}
    try:
        report = control.ask(settings.state_dir, {"ask": "status"})
    except Error as error:
        yield Check("daemon", "warning", str(error))
    else:
        followed = {container["id"]: container for container in report["containers"]}
        yield _daemon(report, settings)
    try:
        yield from _engine(settings, followed)
    except Error as error:
        yield _failed("engine", error)


def _keys(settings: Settings) -> Check:
    try:
        codec = Codec.from_settings(settings.encryption)
    except Error as error:
        return _failed("keys", error)
    if not codec.recipients:
        return Check("keys", "ok", "no client-side encryption is set")
    found = f"encrypting to {', '.join(codec.recipients)}"
    if not codec.reads_own_blocks:
        remedy = "to restore here, set encryption.identity_file to the private key of one of them"
        return Check("keys", "warning", f"{found}; {remedy}")
    if (path := settings.encryption.identity_file) and os.stat(path).st_mode & 0o007:
        return Check("keys", "warning", f"other users can read the private key; run `chmod 600 {path}`")
    return Check("keys", "ok", f"{found}, with a private key")


def _round_trip(store: Store) -> Check:
    key, data = names.unique(_PROBES), os.urandom(32)
    store.put(key, data)
    try:
        if store.get(key) != data or key not in (item.key for item in store.objects(key)):
            raise StoreError(
                f"the store {store.url} does not give back what it has just taken; check for a proxy or cache"
            )
    finally:
        try:
            store.delete([key])
            refusal = None
        except StoreError as error:
            refusal = error
    if refusal:
        return Check("store", "warning", f"capture and restore work, but `prune` and `rm` do not: {refusal}")
    return Check("store", "ok", f"wrote, read, listed and deleted an object in {store.url}")


def _disk(name: str, folder: str, floor: int, setting: str) -> Check:
    nearest = next(path for path in (Path(folder), *Path(folder).parents) if os.path.exists(path))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        detail = f"{nearest} is not a folder that this user can write to; try sudo, or choose another folder"
        return Check(name, "failed", detail, Exit.STORE)
    free = shutil.disk_usage(nearest).free
    found = f"{format_size(free)} free for {folder}"
    remedy = f"writing stops at {format_size(floor)}: free some space, or lower {setting}"
    if free < floor:
        return Check(name, "failed", f"{found}, and {remedy}", Exit.STORE)
    return Check(name, "warning", f"{found}, and {remedy}") if free < 2 * floor else Check(name, "ok", found)


def _inotify() -> Check:
    try:
        limits = {name: int((INOTIFY / name).read_text()) for name in _INOTIFY_LEAST}
    except OSError as error:
        return Check("inotify", "warning", f"cannot read {error.filename}; check that /proc/sys is mounted")
    found = ", ".join(f"{name} is {value}" for name, value in limits.items())
    if low := [
        f"fs.inotify.{name}={least}" for name, least in _INOTIFY_LEAST.items() if limits[name] < least
    ]:
        remedy = f"run `sysctl {' '.join(low)}`, and keep it in /etc/sysctl.d"
        return Check("inotify", "warning", f"{found}, so some folders may be polled; {remedy}")
    return Check("inotify", "ok", found)


def _daemon(report: control.Message, settings: Settings) -> Check:
    if report["problems"]:
        return Check("daemon", "failed", "; ".join(report["problems"]), Exit.FAILED)
    if report["store"] != settings.store.rstrip("/"):
        return Check("daemon", "warning", f"it uses another store; check that with --store {report['store']}")
    return Check("daemon", "ok", f"{'healthy' if report['ready'] else 'starting'} (pid {report['pid']})")


def _engine(settings: Settings, followed: dict[str, control.Message]) -> Iterator[Check]:
    from agentstated.daemon.worker import is_wanted
    from agentstated.runtimes.factory import open_runtime

    with closing(open_runtime(config.host_id(settings))) as engine:
        states = engine.containers(settings.only_label)
        live = [container for container, state in states.items() if state in ("running", "paused")]
        yield Check("engine", "ok", f"Docker {engine.version()}; running containers: {len(live)}")
        for reference in live:
            try:
                container = engine.inspect(reference)
                name = f"container {container.name}"
                if known := followed.get(container.id):
                    # The daemon may have privileges that we lack.
                    yield _access(name, known["access"], known["reason"], known["exposure"])
                elif is_wanted(container, settings):
                    yield _try_access(name, engine, container, settings)
                else:
                    yield Check(name, "ok", "left alone, by its agentstated.enable label or by opt_in")
            except NotFoundError:
                continue


def _try_access(name: str, engine: "Runtime", container: "Container", settings: Settings) -> Check:
    """Exec access would run a shell in the container, so it is only ever inferred."""
    reason = "the access setting is exec"
    if settings.access != "exec":
        try:
            with engine.attach(container, "direct") as access:
                return _access(name, access.way, access.reason, access.exposure)
        except EngineError as error:
            if settings.access == "direct":
                return _failed(name, error)
            reason = str(error).partition("; ")[0]
    exposure = None
    if container.auto_remove or any(mount.type == "tmpfs" and mount.writable for mount in container.mounts):
        exposure = (
            "with --rm or a tmpfs, its last second of writes may be lost; "
            "use direct access, which needs root on the Docker host"
        )
    return _access(name, "exec", reason, exposure)


def _access(name: str, way: str, reason: str, exposure: str | None) -> Check:
    found = f"{way} access ({reason})"
    return Check(name, "warning", f"{found}; {exposure}") if exposure else Check(name, "ok", found)
