"""Write a session's files as a tar or a zip, or its conversation as one self-contained web page.

examples:
  agentstated export latest -o review.html
  agentstated export 3f2a -o session.tar.zst --at 2027-01-31T14:30
  agentstated export --tag run=4711 --path 'reports/**' -o reports.zip
  agentstated export 3f2a -o - --format tar | tar -t
"""

import os
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from agentstated.archive.layout import unescape
from agentstated.cli import selection, terminal
from agentstated.errors import Exit, UsageError
from agentstated.review.conversation import Conversation
from agentstated.review.export import Caveats, write_package
from agentstated.settings import Settings

_FORMATS = ("tar", "tar.gz", "tar.zst", "zip", "html")
_ENDINGS = {f".{name}": name for name in _FORMATS} | {".tgz": "tar.gz", ".htm": "html"}


def configure(parser: ArgumentParser) -> None:
    selection.add_session(parser, tags=True)
    parser.add_argument("--path", metavar="GLOB", action="append", default=[], help="only these files")
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="where to write; - is stdout")
    parser.add_argument("--format", choices=_FORMATS, help="default: by the ending of FILE")


def run(args: Namespace, settings: Settings) -> int:
    endings = (name for ending, name in _ENDINGS.items() if args.output.lower().endswith(ending))
    form = args.format or next(endings, None)
    if form is None:
        raise UsageError(f"end {args.output!r} with one of .{', .'.join(_FORMATS)}, or give --format")
    if args.path and form == "html":
        raise UsageError("--path chooses the files of a tar or a zip, and a web page holds none")
    session, point = selection.chosen(args, settings)
    state = session.state(point)
    if omitted := selection.unmatched(state, args.path):
        state.files = {stored: entry for stored, entry in state.files.items() if stored not in omitted}
        state.skipped = {stored: skip for stored, skip in state.skipped.items() if stored not in omitted}
        state.deleted -= omitted
    conversation = Conversation(session, state)
    unsafe: dict[str, str] = {}
    with _output(args.output) as output:
        if form == "html":
            from agentstated.web.standalone import write_page

            write_page(conversation, output)
        else:
            unsafe = write_package(session, state, form, output)  # type: ignore[arg-type]

    caveats = Caveats.of(state)
    for container, reason in caveats.gaps.items():
        terminal.warn(f"incomplete: the last writes of container {container[:12]} may be missing: {reason}")
    terminal.warn_of("incomplete: not stored", map(unescape, caveats.lost))
    terminal.warn_of("incomplete: thinned by prune", map(unescape, caveats.thinned))
    terminal.warn_of(
        "skipped at capture", map(unescape, [path for path, skip in caveats.skipped.items() if not skip.lost])
    )
    terminal.warn_of("masked or flagged for credentials", map(unescape, caveats.masked))
    terminal.warn_of("left out as unsafe to unpack (see manifest.json)", map(unescape, unsafe))
    if conversation.faults:
        terminal.warn(f"passed over {conversation.faults}")
    if not point.closed and not args.at:
        terminal.warn(f"the session has not closed; this is checkpoint {point.sequence}")
    return Exit.OK if caveats.complete and not conversation.passed_over["thinned"] else Exit.PARTIAL


@contextmanager
def _output(name: str) -> Iterator[IO[bytes]]:
    """A private file that gets its name only once it is whole."""
    if name == "-":
        if sys.stdout.isatty():
            raise UsageError("an export does not go to a terminal: redirect it, or give -o FILE")
        yield sys.stdout.buffer
        return
    path = Path(name)
    if path.is_symlink() or (path.exists() and not path.is_file()):
        raise UsageError(f"{name} is not a plain file: give another name, or `-o -` for stdout")
    try:
        descriptor, partial = tempfile.mkstemp(prefix=".agentstated-", dir=path.parent)
    except OSError as error:
        raise UsageError(f"cannot write {name}: {error.strerror}") from None
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
