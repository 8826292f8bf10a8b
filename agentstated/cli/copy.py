"""Copy sessions to another store, with their order, branches, pins and digests, and verify each copy.

Run it again to finish an interrupted copy, or to send what is new. It deletes nothing in either store.
It exits with 7 if a session is damaged, and with 3 if one was left out for another reason.

examples:
  agentstated copy ~/.local/share/agentstated/store s3://my-bucket/agents
  agentstated copy s3://my-bucket/agents ./backup 3f2a 91c0
  agentstated copy s3://my-bucket/agents s3://acme-agents/ --workspace acme/shop
"""

import os
import threading
from argparse import ArgumentParser, Namespace

from agentstated import config
from agentstated.archive.archive import Archive
from agentstated.archive.maintenance import inventory
from agentstated.archive.maintenance.copying import Copied, Copier
from agentstated.archive.parallel import ahead
from agentstated.archive.session import UNREADABLE
from agentstated.cli import selection, terminal
from agentstated.errors import Error, Exit, NotFoundError, RefusedError, UsageError
from agentstated.settings import Settings, same_store
from agentstated.spool.overlay import SpooledStore
from agentstated.units import format_size

_SESSIONS_AT_ONCE = 4


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="FROM-STORE", help="s3://bucket/prefix, or a folder")
    parser.add_argument("target", metavar="TO-STORE", help="likewise")
    parser.add_argument("sessions", metavar="SESSION", nargs="*", help="default: every session")
    parser.add_argument("--workspace", metavar="NAME", help="only this workspace's sessions and branches")
    parser.add_argument(
        "--as-is", action="store_true", help="even if not encrypted as TO-STORE's settings say"
    )
    parser.add_argument("--json", action="store_true", help="print an array, with an object for each session")


def run(args: Namespace, settings: Settings) -> int:
    sides = [_settings_for(args, store) for store in (args.source, args.target)]
    source, target = map(Archive.from_settings, sides)
    urls = [os.path.realpath(url) if url[0] == "/" else url for url in (source.store.url, target.store.url)]
    if same_store(*urls):
        raise UsageError(f"FROM-STORE and TO-STORE are both {urls[0]}")
    args.sessions = [selection.id_or_reference(sides[0], name, args.workspace) for name in args.sessions]
    sessions = _sessions(args, source)
    copier = Copier(source, target, as_is=args.as_is, workspace=args.workspace)
    spooled, lock, sent = SpooledStore(source.store, settings.state_dir), threading.Lock(), 0

    def count(size: int) -> None:
        nonlocal sent
        with lock:
            sent += size
            progress.update(sent)

    def copy(session: str) -> Copied | Error | None:
        try:
            return copier.copy(session, count) if source.session(session).exists else None
        except (*UNREADABLE, RefusedError) as error:
            return error

    rows: list[dict[str, object]] = []
    code = Exit.OK
    with terminal.Progress("copying") as progress:
        for session, result in zip(sessions, ahead(copy, sessions, _SESSIONS_AT_ONCE), strict=True):
            if isinstance(result, Error):
                terminal.warn(f"session {session}: {result}")
                rows.append({"id": session, "ok": False, "problem": str(result)})
                code = max(code, Exit.PARTIAL if isinstance(result, RefusedError) else result.exit_code)
            elif result:
                rows.append({"id": session, "ok": True, **vars(result)})
                if not args.json:
                    print(terminal.safe(_line(result)), flush=True)
    if waiting := spooled.waiting():
        terminal.warn(
            f"{len(waiting)} objects are still in this host's spool: copy again once they are stored"
        )
        code = code or Exit.PARTIAL
    if not rows:
        whose = "" if args.workspace is None else f" of workspace {args.workspace}"
        raise NotFoundError(f"there is no session{whose} in {source.store.url}")
    if args.json:
        terminal.print_json(rows)
    return code


def _settings_for(args: Namespace, store: str) -> Settings:
    """A tenant's store is reached with that tenant's settings."""
    (settings,) = config.load(args.config, args.overrides | {"store": store}).stores()
    return settings


def _sessions(args: Namespace, source: Archive) -> list[str]:
    if args.sessions:
        return list(dict.fromkeys(inventory.find(source, name, args.workspace).id for name in args.sessions))
    if args.workspace is None:
        return list(source.ids())
    from agentstated.jobs.remove import in_workspace

    return [listing.id for listing in in_workspace(source, args.workspace, terminal.warn)]


def _line(copied: Copied) -> str:
    sent = (
        f"copied {copied.objects} objects, {format_size(copied.size)}" if copied.objects else "already there"
    )
    return f"{copied.id}  {sent}; {'verified' if copied.decrypted else 'compared byte for byte'}"
