"""Keep a session from being pruned, by any host and whatever its `retain` says.

examples:
  agentstated pin 3f2a
  agentstated pin 3f2a --remove
"""

from argparse import ArgumentParser, Namespace

from agentstated.archive.archive import Archive
from agentstated.archive.maintenance import inventory, pins
from agentstated.cli import selection, terminal
from agentstated.errors import Exit
from agentstated.settings import Settings
from agentstated.spool import overlay


def configure(parser: ArgumentParser) -> None:
    selection.add_session(parser, moment=False)
    parser.add_argument("--remove", action="store_true", help="take the pin out")


def run(args: Namespace, settings: Settings) -> int:
    archive = Archive.from_settings(settings)
    seen = overlay.with_spool(archive, settings)
    reference = selection.id_or_reference(settings, args.session, args.workspace)
    listing = inventory.list_session(archive, inventory.find(seen, reference, args.workspace).id)
    if args.remove:
        pins.unpin(listing)
    else:
        pins.pin(listing)
        # A pruner may have got there first, and a pin on what has gone would be false comfort.
        seen.find(listing.id)
    print(f"{terminal.safe(listing.id)} is {'not pinned' if args.remove else 'pinned'}")
    return Exit.OK
