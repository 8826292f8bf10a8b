"""Gives each command the settings of the store that it means. No command chooses a tenant by itself."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Generic, TypeVar

from agentstated import config
from agentstated.background import aside
from agentstated.cli import terminal
from agentstated.errors import Error, Exit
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
    for container in () if settings.only_store else _given(args, "container"):
        from agentstated.runtimes.factory import open_runtime

        runtime = open_runtime(config.host_id(settings), state_dir=settings.state_dir)
        workspaces.append(runtime.inspect(container).workspace.name)
    if args.command in _ACROSS and not (workspaces or sessions or settings.only_store):
        return settings
    return one_store(settings, workspaces, sessions, None if args.command in _DESTRUCTIVE else terminal.warn)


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
