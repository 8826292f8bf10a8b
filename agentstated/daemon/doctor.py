"""What `doctor` looks at. Nothing here runs a command in a container, or signals one."""

import os
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from stat import S_ISLNK
from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from msgspec.structs import replace

from agentstated import config
from agentstated.archive import names
from agentstated.archive.codec import Codec
from agentstated.archive.parallel import ahead
from agentstated.daemon import control
from agentstated.daemon.status import ContainerStatus, Status, StatusRequest
from agentstated.errors import EngineError, Error, Exit, NotFoundError, RemovedError, StoreError
from agentstated.redact.key_check import check_seals
from agentstated.settings import Settings
from agentstated.stores.factory import open_store
from agentstated.stores.store import Store
from agentstated.units import format_size

if TYPE_CHECKING:
    from agentstated.runtimes.access import Access
    from agentstated.runtimes.base import Runtime
    from agentstated.runtimes.container import Container

INOTIFY = Path("/proc/sys/fs/inotify")
# Below these, a large working directory is polled, or a burst of writes costs a rescan.
_INOTIFY_LEAST = {"max_user_watches": 65_536, "max_user_instances": 128, "max_queued_events": 16_384}
# `prune` clears this folder, so a probe that could not be deleted does not stay for ever.
_PROBES = "clock/"
_STATE_PATHS = 2000


class Check(Struct, frozen=True):
    name: str
    result: Literal["ok", "warning", "failed"]
    # What was found and, unless it is ok, what to do.
    detail: str
    exit_code: Exit = Exit.OK


def _failed(name: str, error: Error) -> Check:
    return Check(name, "failed", str(error), error.exit_code)


def of_store(settings: Settings) -> Iterator[Check]:
    """Every store is checked, side by side. Among several, a check is named after its store."""
    stores = settings.stores()
    for each, checks in zip(stores, ahead(lambda each: list(_of_store(each)), stores), strict=True):
        yield from (replace(c, name=f"{c.name} ({each.store})") if stores[1:] else c for c in checks)


def _of_store(settings: Settings) -> Iterator[Check]:
    yield _keys(settings)
    if not settings.store.startswith("s3://"):
        yield _disk("store disk", settings.store, settings.folder.min_free, "folder.min_free")
    try:
        yield _round_trip(open_store(settings))
    except Error as error:
        yield _failed("store", error)
        return
    try:
        yield Check("seals", *check_seals(settings))
    except Error as error:
        yield _failed("seals", error)


def of_host(settings: Settings) -> Iterator[Check]:
    yield _disk("spool disk", settings.state_dir, settings.spool.min_free, "spool.min_free")
    yield _inotify()
    followed = {}
    try:
        report = control.ask_for(Status, settings.state_dir, StatusRequest())
    except Error as error:
        yield Check("daemon", "warning", str(error))
    else:
        followed = {container.id: container for container in report.containers}
        yield _daemon(report, settings)
    if settings.nri_socket:
        # Only the daemon registers with NRI, and its own check has told how that went.
        return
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


def _daemon(report: Status, settings: Settings) -> Check:
    if report.problems:
        return Check("daemon", "failed", "; ".join(report.problems), Exit.FAILED)
    if report.store != settings.store.rstrip("/"):
        return Check("daemon", "warning", f"it uses another store; check that with --store {report.store}")
    patterns = {pattern for tenant in settings.tenants for pattern in tenant.workspaces}
    if {pattern for each in report.stores for pattern in each.workspaces} != patterns:
        return Check("daemon", "warning", "it has other tenants than the settings; reload it")
    return Check("daemon", "ok", f"{'healthy' if report.ready else 'starting'} (pid {report.pid})")


def _engine(settings: Settings, followed: dict[str, ContainerStatus]) -> Iterator[Check]:
    from agentstated.runtimes import labels
    from agentstated.runtimes.factory import open_runtime

    with closing(open_runtime(config.host_id(settings), state_dir=settings.state_dir)) as runtime:
        states = runtime.containers(settings.only_label)
        live = [container for container, state in states.items() if state in ("running", "paused")]
        found = f"{runtime.name} {runtime.version()}; running containers: {len(live)}"
        missing = runtime.exit_delay and runtime.exit_delay.missing()
        yield Check("engine", "warning", f"{found}; {missing}") if missing else Check("engine", "ok", found)
        for reference in live:
            try:
                container = runtime.inspect(reference)
                name = f"container {container.name}"
                if known := followed.get(container.id):
                    # The daemon may have privileges that we lack.
                    yield _access(name, known.access, known.reason, known.exposure)
                elif labels.is_enabled(container.labels, opt_in=settings.opt_in):
                    yield _try_access(name, runtime, container, settings)
                else:
                    yield Check(name, "ok", "left alone, by its agentstated.enable label or by opt_in")
            except (NotFoundError, RemovedError):
                continue


def _try_access(name: str, runtime: "Runtime", container: "Container", settings: Settings) -> Check:
    """Nothing is run in the container, since only `Access.found_state` allows that."""
    try:
        with runtime.attach(container, settings.access) as access:
            if access.cheap_listing and (unreadable := next(_unreadable_state(access), None)):
                return Check(name, "failed", f"{unreadable}; run as root, or set access to exec", Exit.ENGINE)
            return _access(name, access.way, access.reason, access.exposure)
    except RemovedError:
        raise
    except EngineError as error:
        return _failed(name, error)


def _unreadable_state(access: "Access") -> Iterator[str]:
    """Try the folders in which the container's processes would have an agent keep its state."""
    from agentstated.agents.registry import AGENTS

    fs = access.filesystem
    places = [(process.env, process.cwd or "/") for process in fs.processes()]
    places.append((access.container.env, access.container.workdir))
    tops = {next(agent.state_folders(env, cwd), None) for agent in AGENTS for env, cwd in places}
    queue = deque(filter(None, tops))
    for _ in range(_STATE_PATHS):
        if not queue:
            return
        path = queue.popleft()
        try:
            if (entries := fs.scan(fs.resolve(path) if path in tops else path)) is None:
                fs.read_if_there(path, 1)
            queue += (
                f"{path}/{entry}" for entry, found in (entries or {}).items() if not S_ISLNK(found.mode)
            )
        except OSError as error:
            yield f"cannot read the agent's state in {path}: {error.strerror}"


def _access(name: str, way: str, reason: str, exposure: str | None) -> Check:
    found = f"{way} access ({reason})"
    return Check(name, "warning", f"{found}; exposed: {exposure}") if exposure else Check(name, "ok", found)
