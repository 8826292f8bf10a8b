"""What all the sessions of one container share."""

import os
import posixpath
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from os import fsencode

from agentstated.archive.layout import unescape
from agentstated.capture.options import CaptureOptions
from agentstated.capture.scan.trees import Trees
from agentstated.clock import Clock
from agentstated.fs.base import Stat
from agentstated.fs.fingerprint import fingerprint, is_racy
from agentstated.logs import log
from agentstated.paths import parents, within
from agentstated.redact import learning
from agentstated.redact.keyring import Keyring
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.runtimes import labels
from agentstated.runtimes.access import Access, Activity
from agentstated.runtimes.container import short_id
from agentstated.saver.sealer import Sealer
from agentstated.saver.secret_objects import SecretObjects
from agentstated.settings import Settings
from agentstated.spool.destination import Destination
from agentstated.state.ledger import Ledgers
from agentstated.units import UnitError, parse_duration

# Of a container's share of inotify watches, this many are kept for the agents' own folders.
_RESERVED_WATCHES = 2_000


@dataclass(frozen=True)
class Pass:
    """What one round of looking and reading is asked to do."""

    options: CaptureOptions
    # Put nothing off, and read each file whose times cannot show that it is unchanged.
    final: bool = False
    # Compare a log in full, though it seems only to have grown.
    verify: bool = False
    # The container has ended.
    ended: bool = False


def lifetime(container: str, started_ns: int) -> str:
    """Names the time from one start of a container to its end."""
    return f"{short_id(container)}@{started_ns // 1_000_000}"


class ContainerContext:
    def __init__(
        self, destination: Destination, access: Access, options: CaptureOptions, clock: Clock
    ) -> None:
        self.destination, self.access, self.clock = destination, access, clock
        container = self.container = access.container
        self.fs = access.filesystem
        settings = destination.settings
        self.ledgers = Ledgers(destination.ledgers, container.id)
        self.secrets = KnownSecrets({*settings.capture.mask_env, *options.mask_env})
        self.secrets.learn_tokens(options.secrets)
        self.secret_objects = SecretObjects(self.fs, self.secrets)
        self.keyring = Keyring.from_settings(settings)
        self.sealer = Sealer(self.keyring, self.secrets, container.workspace.name)
        self.trees = Trees(access, self.ledgers)
        self.lifetime = lifetime(container.id, container.started_ns)
        self.our_folders = _our_folders(
            settings, {m.source: m.path for m in container.mounts if m.type == "bind"}, options.root
        )
        self.tags = labels.tags(container.labels)
        self.retain = _retain(container.labels, container.name)
        # On the monotonic clock: the last sign of progress in the present pass. None between passes.
        self.heartbeat: float | None = None
        # Working folders are watched only by a capture that will wait for their events.
        self.follows = False
        # There are more working folders than watches, so the rest have to be polled.
        self.partly_watched = False
        self._watched: set[str] = set()
        self.imports = options.config_dir is not None
        # By path: the fingerprint of each credential file that was learned from, and why one could not be.
        self._learned: dict[str, int] = {}
        self.unlearned: dict[str, str] = {}
        self._homes: set[str] = set()

    @property
    def settings(self) -> Settings:
        """A reload replaces them."""
        return self.destination.settings

    def beat(self) -> None:
        self.heartbeat = self.clock.monotonic()

    def watch(self, folder: str, *, bulk: bool) -> None:
        if not (self.follows and self.access.has_file_events):
            return
        if bulk and folder not in self._watched:
            if len(self._watched) >= _RESERVED_WATCHES and len(self._watched) >= _most_bulk_watches():
                self.partly_watched = True
                return
            self._watched.add(folder)
        self.access.watch(folder)

    def unwatch(self, folders: Collection[str]) -> None:
        """These folders no longer exist."""
        self._watched.difference_update(folders)

    def learn_file(self, path: str, stat: Stat, pushed: Callable[[], bytes | None] | None = None) -> None:
        if self._learned.get(path) == fingerprint(stat):
            return
        try:
            learning.learn_file(self.fs, path, self.secrets, pushed)
        except OSError as error:
            self.unlearned[path] = f"{error.strerror}, so its secrets are not masked"
            return
        self.unlearned.pop(path, None)
        if not is_racy(stat, self.clock.time(), self.fs.tick_ns):
            self._learned[path] = fingerprint(stat)

    def learn_home(self, home: str, activity: Activity) -> None:
        """Learn from the credential files that other programs keep under the agent's home."""
        places = _credential_places(home)
        if not home or (
            home in self._homes and not activity.everything and places.isdisjoint(activity.paths)
        ):
            return
        self._homes.add(home)
        for folder in {posixpath.dirname(path) for path in places}:
            self.watch(folder, bulk=False)
        for path in places & self.unlearned.keys():
            del self.unlearned[path]
        for path, error in learning.learn_home(self.fs, home, self.secrets).items():
            self.unlearned[path] = f"{error.strerror}, so its secrets are not masked"

    def is_plain(self, stored: str) -> bool:
        """Whether stored names hold no secret, and so are stored as they are."""
        return not self.secrets.masker.in_name(fsencode(unescape(stored)))


@lru_cache(64)
def _credential_places(home: str) -> frozenset[str]:
    """The usual credential files under a home, and the folders on the way to them."""
    files = [posixpath.join(home, name) for name in (*learning.HOME_FILES, ".ssh")]
    return frozenset(p for file in files for p in (file, *parents(file)) if p != home and within(p, home))


def _most_bulk_watches() -> int:
    from agentstated.fs.inotify import watch_share

    return watch_share() - _RESERVED_WATCHES


def _our_folders(settings: Settings, mounts: dict[str, str], root: str | None) -> frozenset[str]:
    """Where the container sees our state, our store and our key."""
    ours = [
        os.path.realpath(path)
        for path in (settings.state_dir, settings.store, settings.secrets.key_file, *settings.other_paths)
        if path and path[0] == "/"
    ]
    return frozenset(
        posixpath.normpath(posixpath.join(inside, os.path.relpath(path, source)))
        for source, inside in (mounts | ({root: "/"} if root else {})).items()
        for path in ours
        if within(path, source)
    )


def _retain(own: Mapping[str, str], name: str) -> float | None:
    try:
        return parse_duration(own[labels.RETAIN]) if own.get(labels.RETAIN) else None
    except UnitError as error:
        log().warning(f"ignoring {labels.RETAIN}", container=name, cause=str(error))
        return None
