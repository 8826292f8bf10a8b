"""Check every digest and every chain of checkpoints, in one session or the whole store.

It exits with 7 if anything is damaged or missing, and with 8 if it lacks the key to a session.
A chain cannot show that its end was cut off: record the session's digest elsewhere, and pass it to --head.

examples:
  agentstated verify
  agentstated verify 3f2a --head "$(cat head.txt)"
"""

import re
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import chain

from agentstated.archive.archive import Archive
from agentstated.archive.maintenance import inventory, verification
from agentstated.archive.maintenance.inventory import SessionListing
from agentstated.archive.maintenance.verification import Verification
from agentstated.archive.parallel import ahead
from agentstated.cli import selection, terminal
from agentstated.cli.tenants import EachStore
from agentstated.errors import Exit, NotFoundError, UsageError
from agentstated.redact.keyring import Keyring
from agentstated.settings import Settings
from agentstated.spool.overlay import SpooledStore
from agentstated.units import format_size

_SESSIONS_AT_ONCE = 3
_printing = threading.Lock()


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("session", metavar="SESSION", nargs="?", help="default: every session")
    parser.add_argument("--workspace", metavar="NAME", help="whose `latest`; other workspaces are refused")
    parser.add_argument("--head", metavar="DIGEST", help="a digest that an earlier `verify` printed")
    parser.add_argument("--json", action="store_true", help="print an array, with an object for each session")


def run(args: Namespace, settings: Settings) -> int:
    if args.session is None and (args.head is not None or args.workspace is not None):
        raise UsageError("--head and --workspace need a SESSION")
    head = None if args.head is None else args.head.strip().lower()
    if head is not None and not re.fullmatch("[0-9a-f]{64}", head):
        raise UsageError("--head takes the 64 hexadecimal digits that `agentstated verify` prints")
    stores = EachStore(settings, lambda own: _verify(args, own, head))
    results = list(chain.from_iterable(stores))
    damaged, locked = sum(bool(v.problems) for v in results), sum(bool(v.locked) for v in results)
    if args.json:
        terminal.print_json([{"ok": not v.problems and not v.locked, **vars(v)} for v in results])
    elif args.session is None:
        print(
            f"sessions: {len(results)}, damaged: {damaged}" + (f", not checked: {locked}" if locked else "")
        )
    return Exit.DAMAGED if damaged else Exit.KEY if locked else stores.exit_code


def _verify(args: Namespace, settings: Settings, head: str | None) -> list[Verification]:
    archive = Archive.from_settings(settings)
    listings: Iterable[SessionListing] = inventory.list_store(archive)
    if args.session is not None:
        spooled = SpooledStore(archive.store, settings.state_dir)
        reference = selection.id_or_reference(settings, args.session, args.workspace)
        session = inventory.find(Archive(spooled, archive.codec), reference, args.workspace).id
        if spooled.holds(session):
            terminal.warn(f"what this host's spool still holds of session {session} is not checked")
        listings = [inventory.list_session(archive, session)]

    unseal = Keyring.from_settings(settings).open

    def check(listing: SessionListing) -> Verification:
        result = Verification(listing.id) if listing.emptied else verification.verify(listing, head, unseal)
        # A pruner or a writer at work can make one listing look like damage.
        if result.problems and (fresh := inventory.list_session(archive, listing.id)).times != listing.times:
            return verification.verify(fresh, head, unseal)
        return result

    results = []
    for result in ahead(check, listings, _SESSIONS_AT_ONCE):
        if result.heads or result.problems or result.locked:
            results.append(result)
            if not args.json:
                with _printing:
                    _print(result)
    if args.session is not None and not results:
        raise NotFoundError(f"session {args.session} has no checkpoint in {archive.store.url}")
    return results


def _print(result: Verification) -> None:
    if result.problems:
        outcome = terminal.paint("DAMAGED", "red")
    elif result.locked:
        outcome = terminal.paint(f"not checked: {result.locked}", "yellow")
    else:
        outcome = f"{terminal.paint('ok', 'green')}  checkpoints: {result.checkpoints}, "
        outcome += format_size(result.size) + (", some versions thinned" if result.thinned else "")
    print(f"{terminal.safe(result.id)}  {outcome}")
    for name, problem in result.problems.items():
        print(terminal.safe(f"  {name}: {problem}"))
    if result.digest and len(result.heads) > 1:
        print(f"  session, all branches  {result.digest}")
    for head in result.heads:
        print(f"  head {head.checkpoint}  {head.digest or '(unreadable)'}")
        if result.problems:
            print(f"    last good checkpoint: {head.last_good or 'none'}")
    for old in result.redactions:
        when = datetime.fromtimestamp(old.time, UTC).isoformat(timespec="seconds")
        was = f"{old.checkpoint}  {old.digest or '(its digest is sealed)'}"
        print(terminal.safe(f"  redacted {when}: {old.replaced_by} replaces head {was}"))
    if result.recorded:
        later = f"later checkpoints: {result.later}" if result.later else "nothing follows it"
        what = (
            "the whole session's"
            if result.recorded == verification.WHOLE_SESSION
            else f"checkpoint {result.recorded}"
        )
        print(f"  the recorded digest is {what}; {later}")
