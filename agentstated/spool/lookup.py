"""Which tenant's store a command means, by the workspaces and the sessions that it names."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing
from functools import partial

from agentstated import config
from agentstated.archive import names
from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from agentstated.archive.session import UNREADABLE
from agentstated.background import aside
from agentstated.errors import NotFoundError, RefusedError, StoreError, StoreUnavailableError, UsageError
from agentstated.settings import Settings
from agentstated.spool.overlay import SpooledStore
from agentstated.stores.factory import open_store

# Once one store has shown a session's whole id, this is how long the others get to show it too.
_PATIENCE = 2.0
_CHOOSE = "say which with --workspace or --store"


def one_store(
    settings: Settings,
    workspaces: Sequence[str | None] = (),
    sessions: Sequence[str] = (),
    warn: Callable[[str], None] | None = None,
    container: str | None = None,
) -> Settings:
    """The settings of the one store that has all of these workspaces, or else all of these sessions.

    A `container` counts as its workspace. With `warn`, a whole id that one store has is enough
    though another store does not answer.
    """
    stores = settings.stores()
    if len(stores) == 1:
        return stores[0]
    if container:
        from agentstated.runtimes.factory import open_runtime

        with closing(open_runtime(config.host_id(settings), state_dir=settings.state_dir)) as runtime:
            workspaces = [*workspaces, runtime.inspect(container).workspace.name]
    if named := [name for name in workspaces if name is not None]:
        found = {name: settings.for_workspace(name) for name in named}
    else:
        found = {reference: _holder(stores, reference, warn) for reference in sessions}
    if not found:
        raise UsageError(f"this works on one store at a time, and there are {_listed(stores)}: {_CHOOSE}")
    if len({each.store for each in found.values()}) > 1:
        places = ", ".join(f"{name} is in {each.store}" for name, each in found.items())
        raise RefusedError(f"that would cross from one tenant's store to another's: {places}")
    return next(iter(found.values()))


def _holder(stores: list[Settings], reference: str, warn: Callable[[str], None] | None) -> Settings:
    asked = {aside(partial(_find, each, reference)): each for each in stores}
    ids: dict[Settings, str] = {}
    failures: dict[Settings, StoreError] = {}
    pending, until = set(asked), None
    while pending and (until is None or time.monotonic() < until):
        done, pending = wait(pending, until and until - time.monotonic(), FIRST_COMPLETED)
        for answer in done:
            try:
                if (found := answer.result()) is not None:
                    ids[asked[answer]] = found
            except StoreError as error:
                failures[asked[answer]] = error
        if until is None and reference in ids.values():
            until = time.monotonic() + _PATIENCE
    failures |= {asked[answer]: StoreUnavailableError("it does not answer") for answer in pending}
    exact = [each for each in stores if ids.get(each) == reference]
    holders = exact or [each for each in stores if each in ids]
    if len(holders) > 1:
        raise UsageError(f"{reference} names a session in each of {_listed(holders)}: {_CHOOSE}")
    for each, failure in failures.items():
        doubt = f"cannot tell whether {each.store} has a session {reference} ({failure})"
        if not (exact and warn):
            raise type(failure)(f"{doubt}: choose a store with --workspace or --store")
        warn(doubt)
    if not holders:
        raise NotFoundError(
            f"there is no session {reference} in {_listed(stores)}: `agentstated ls` lists them"
        )
    return holders[0]


def _find(settings: Settings, reference: str) -> str | None:
    """The id that a store has for a reference, "" if it has no single one, or None. It needs no key."""
    try:
        names.escape_id(reference)
    except UsageError:
        return None
    archive = Archive(SpooledStore(open_store(settings), settings.state_dir), Codec())
    try:
        return archive.find(reference).id
    except NotFoundError:
        return None
    except (UsageError, *UNREADABLE):
        # The command meets this again once the store is chosen, and reports it.
        return ""


def _listed(stores: Sequence[Settings]) -> str:
    more = f" and {len(stores) - 5} more" if stores[5:] else ""
    return ", ".join(each.store for each in stores[:5]) + more
