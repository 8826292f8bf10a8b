"""Gives each command the settings of the store that it means. No command chooses a tenant by itself."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

from agentstated.background import aside
from agentstated.cli import terminal
from agentstated.errors import Error, Exit, NotFoundError, UsageError
from agentstated.settings import Settings

T = TypeVar("T")

# These learn their workspaces as they go, or open no store of the settings' choosing.
_UNNARROWED = frozenset(
    {"daemon", "sidecar", "status", "doctor", "run", "sync", "wait", "copy", "keygen", "completion"}
)
# Unless a workspace or a session is named, these go through `EachStore`.
_ACROSS = frozenset({"ls", "du", "prune", "verify", "grep", "usage", "blame"})
# These never act on a session while a store that might have its namesake is silent.
_DESTRUCTIVE = frozenset({"rm", "redact"})


def narrow(args: Namespace, settings: Settings) -> Settings:
    """Any command that is not listed above gets one store's settings, or is refused."""
    if args.command in _UNNARROWED:
        return settings
    from agentstated.spool.lookup import one_store

    workspaces = [*_given(args, "workspace"), *_given(args, "from_workspace")]
    sessions = [*_given(args, "session"), *_given(args, "sessions"), *_given(args, "other")]
    container, tags = getattr(args, "container", None), getattr(args, "tag", None)
    if args.command in _ACROSS and not (workspaces or sessions or settings.only_store):
        return settings
    if args.command in _DESTRUCTIVE:
        return one_store(settings, workspaces, sessions)
    if settings.only_store or workspaces or container or args.command in _ACROSS:
        return one_store(settings, workspaces, sessions, terminal.warn, container)
    if not tags:
        with suppress(NotFoundError):
            return one_store(settings, (), sessions, terminal.warn)
    return _by_listing(settings, sessions, tags or ())


def _by_listing(settings: Settings, sessions: list[str], tags: Sequence[tuple[str, str]]) -> Settings:
    """For sessions that are named by title, container or tag."""
    from agentstated.cli.selection import find

    def has_them(own: Settings) -> Settings | None:
        with suppress(NotFoundError):
            for reference in [*sessions] or (None,):
                find(own, reference, None, tags, warn=lambda _: None)
            return own
        return None

    holders = list(filter(None, stores := EachStore(settings, has_them)))
    what = " ".join([*sessions, *(f"--tag {key}={value}" for key, value in tags)])[:200]
    if len(holders) > 1 or stores.exit_code:
        where = ", ".join(each.store for each in holders) if holders[1:] else "a store that was left out"
        raise UsageError(f"{what} may name a session in {where}: say which with --workspace or --store")
    if not holders:
        raise NotFoundError(f"there is no session {what} in any store: `agentstated ls` lists them")
    return holders[0]


def _given(args: Namespace, name: str) -> list[str]:
    value = getattr(args, name, None)
    return [] if value is None else value if isinstance(value, list) else [value]


class EachStore(Generic[T]):
    """Runs some work on every store, side by side. Among several, one that fails does not stop the others."""

    def __init__(self, settings: Settings, work: Callable[[Settings], T]) -> None:
        self._stores, self._work = settings.stores(), work
        # That of the first store that failed.
        self.exit_code = Exit.OK

    def __iter__(self) -> Iterator[T]:
        if len(self._stores) == 1:
            yield self._work(self._stores[0])
            return
        answers = [aside(partial(self._work, each)) for each in self._stores]
        for each, answer in zip(self._stores, answers, strict=True):
            try:
                yield answer.result()
            except Error as error:
                terminal.warn(f"left out {each.store}: {error}")
                self.exit_code = self.exit_code or error.exit_code
