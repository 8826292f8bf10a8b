"""The pages of one session."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from urllib.parse import quote

from bottle import HTTPResponse, response

from agentstated.agents.events import Event
from agentstated.agents.registry import is_transcript
from agentstated.archive.layout import escape, unescape
from agentstated.archive.state import State
from agentstated.errors import DamagedError, NotFoundError, ThinnedError, UsageError
from agentstated.review import diffs, files
from agentstated.review.base_diff import against_base
from agentstated.review.blame import blame
from agentstated.review.conversation import Conversation
from agentstated.settings import KIB, MIB
from agentstated.web import parameters
from agentstated.web.moments import Moment
from agentstated.web.rendering import Step, render, steps

EVENTS = 150
FILES = 500
CHANGES = 20
PREVIEW = 256 * KIB
# A page of events ends early once it holds this much text.
_PAGE_TEXT = 4 * MIB
_FILTERS: dict[str, Callable[[Step], bool]] = {
    "prompts": lambda step: step.event.kind == "prompt" and not step.event.agent,
    "errors": lambda step: (step.result or step.event).error,
}
_IMAGES = {f".{name}": f"image/{name}" for name in ("png", "jpeg", "gif", "webp", "avif", "bmp")} | {
    ".jpg": "image/jpeg",
    ".svg": "image/svg+xml",
}


def _page(name: str, moment: Moment, **values: object) -> bytes:
    return b"".join(render(name, page=name, moment=moment, **values))


def conversation(moment: Moment) -> bytes:
    """A closed session opens at its start; a live one, or a chosen moment, at its end."""
    talk = Conversation(moment.session, moment.state)
    start, before = parameters.text("start"), parameters.text("before")
    if only := parameters.text("only"):
        return _filtered(moment, talk, only)
    earlier = later = None
    if not start and (before or parameters.text("tail") or moment.live or moment.pinned):
        events, beyond = _fill(reversed(list(talk.events(before=before, tail=EVENTS + 1))))
        events.reverse()
        earlier, later = events[0].position if beyond else None, before
        refresh = moment.link("session", before=before, tail=1)
    else:
        events, beyond = _fill(talk.events(start=start))
        earlier, later = start if start != "0" else None, beyond.position if beyond else None
        refresh = moment.link("session", start=start or 0)
    values = {"earlier": earlier, "later": later, "refresh": refresh, "faults": talk.faults}
    return _page("session", moment, steps=steps(events), only="", speaker=talk.agent.title, **values)


def _filtered(moment: Moment, talk: Conversation, only: str) -> bytes:
    if only not in _FILTERS:
        raise UsageError(f"the address gives {only[:40]!r} for only, which takes {' or '.join(_FILTERS)}")
    start = parameters.text("start")
    found = list(islice(filter(_FILTERS[only], steps(talk.events(start=start))), EVENTS + 1))
    later = found[EVENTS].event.position if len(found) > EVENTS else None
    values = {"earlier": None, "later": later, "faults": talk.faults, "speaker": talk.agent.title}
    return _page("session", moment, steps=found[:EVENTS], only=only, keep={"only": only}, **values)


def search_hit(moment: Moment) -> HTTPResponse:
    """From a line that a search found to its event, or to that line of its file."""
    stored, line = parameters.text("path"), int(parameters.number("line") or 1)
    talk = Conversation(moment.session, moment.state)
    if is_transcript(moment.state, stored) and (position := talk.position_of(stored, line)):
        target = moment.event_link(position)
    else:
        target = f"{moment.link('file', path=stored, source=1)}#L{line}"
    return HTTPResponse(status=303, Location=target)


def _fill(events: Iterable[Event]) -> tuple[list[Event], Event | None]:
    """A page of events, and the one that comes next."""
    page: list[Event] = []
    size = 0
    for event in events:
        if len(page) == EVENTS or size > _PAGE_TEXT:
            return page, event
        page.append(event)
        size += len(event.text) + sum(map(len, event.input.values()))
        size += sum(len(image.data) for image in event.images)
    return page, None


def file_list(moment: Moment) -> bytes:
    name, masked = parameters.text("name"), parameters.text("masked")
    found = [
        file
        for file in files.listing(moment.state)
        if file.type != "dir" and name.casefold() in file.path.casefold() and (file.masked or not masked)
    ]
    part, later = parameters.page(len(found), FILES)
    keep = {"name": name, "masked": masked}
    return _page("files", moment, files=found[part], total=len(found), later=later, keep=keep)


def file(moment: Moment) -> bytes:
    """The page is there even at a moment when the file is not, so that the timeline can lead to it."""
    state, stored, view = moment.state, parameters.text("path"), parameters.text("view")
    try:
        path, entry = state.layout.absolute(stored), state.files.get(stored)
    except DamagedError:
        raise NotFoundError(f"there is no file {stored} in this session") from None
    shown: dict[str, object] = {}
    if entry is None:
        skip = state.skipped.get(stored)
        shown["note"] = (
            f"Not stored: {skip.reason}" if skip else "The session holds no such file at this point."
        )
    elif state.thinned(entry):
        shown["note"] = "Pruning has thinned out this version. A later checkpoint may hold a newer one."
    elif view:
        comparison = diffs.compare(moment.session, moment.before_change(stored), moment.session, state)
        changed = [change for change in comparison.changes([stored]) if change.stored == stored]
        shown["patch"] = (
            comparison.patch(changed[0]) if changed else diffs.Patch(note="Only its time changed.")
        )
    elif entry.type != "file":
        shown["note"] = f"A symlink to {entry.target}" if entry.type == "link" else "A folder."
    elif _image_type(path):
        shown["image"] = True
    elif files.is_binary(data := moment.session.file(state, entry).read(0, PREVIEW)):
        shown["note"] = "A binary file: download it to see it."
    else:
        shown["text"] = data.decode(errors="backslashreplace")
        if entry.size > PREVIEW:
            shown["note"] = "This is only the start: download the file for the rest."
        elif entry.kind != "transcript":
            # A file can be read even where its history cannot.
            with suppress(DamagedError, ThinnedError, UsageError):
                shown["authors"] = blame(Conversation(moment.session, state), stored).authors
    alone = State(layout=state.layout, files={stored: entry} if entry else {}, places=state.places)
    keep = {"path": stored, "view": view, "source": parameters.text("source")}
    return _page("file", moment, path=path, file=next(iter(files.listing(alone)), None), keep=keep, **shown)


def changes(moment: Moment) -> bytes:
    """By default, what the chosen checkpoint changed or, with none chosen, all that differs from the base."""
    given = parameters.number("base")
    base = int(given) if given is not None else moment.point.sequence - 1 if moment.pinned else 0
    earlier = next((point for point in moment.history if point.sequence == base), None)
    if earlier is None and base >= moment.history[0].sequence:
        raise NotFoundError(f"this branch has no checkpoint {base}")
    start = against_base(moment.session, moment.state, since=moment.state_at(earlier) if earlier else None)
    comparison, notes, unknown = start.comparison, start.notes, start.unknown
    found = comparison.changes()
    part, later = parameters.page(len(found), CHANGES)
    values = {"total": len(found), "base": base, "later": later, "notes": notes, "unknown": unknown}
    return _page("changes", moment, changes=list(comparison.patches(found[part])), **values)


def details(moment: Moment) -> bytes:
    talk = Conversation(moment.session, moment.state)
    return _page("details", moment, usage=talk.usage(), faults=talk.faults)


def file_then(moment: Moment) -> HTTPResponse:
    """From a path in a tool call to that file's page, at the checkpoint that holds it as it was then."""
    path, began = unescape(parameters.text("path")), parameters.number("began")
    if not path.startswith("/"):
        raise UsageError(f"{escape(path)} is not an absolute path")
    stored = moment.state.layout.stored(path)
    point = moment.point
    if began is not None:
        ended = parameters.number("ended") or began
        point = moment.holding(stored, began, ended, writes=bool(parameters.text("writes")))
    entry = moment.state_at(point).files.get(stored)
    if entry and entry.type == "dir":
        target = moment.link("files", at=point.sequence, name=path)
    else:
        target = moment.link("file", at=point.sequence, path=stored)
    return HTTPResponse(status=303, Location=target)


def download(moment: Moment) -> Iterator[bytes]:
    """Always an attachment. An <img> shows one all the same, and runs and fetches nothing that is in it."""
    stored, entry = files.locate(moment.state, parameters.text("path"))
    if entry.type != "file":
        raise NotFoundError(f"{stored} is a folder or a symlink")
    if moment.state.thinned(entry):
        raise ThinnedError(f"prune has thinned out this version of {stored}")
    chunks = moment.session.read(moment.state, entry.pieces)
    # Damage found now gets an error page. Later, the download falls short of its stated length.
    first = list(islice(chunks, 1))
    name = re.sub(r"[^\w.+-]", "_", posixpath.basename(unescape(stored)))[-200:]
    plain = name.encode("ascii", "replace").decode().replace("?", "_")
    response.content_type = _image_type(name) or "application/octet-stream"
    response.content_length = entry.size
    response["Content-Disposition"] = f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name)}"
    response["Content-Security-Policy"] = "default-src 'none'; style-src 'unsafe-inline'; sandbox"
    return chain(first, chunks)


def pulse(moment: Moment) -> str:
    response.content_type = "text/plain"
    return moment.pulse


def _image_type(path: str) -> str | None:
    return _IMAGES.get(posixpath.splitext(path)[1].lower())
