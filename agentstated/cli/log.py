"""Print a session's conversation: all of it, across compactions, with subagents in place.

examples:
  agentstated log latest --tail 20 --follow
  agentstated log 3f2a --since 2027-01-31T14:30 --until 2027-01-31T14:45 --full
  agentstated log 3f2a --path src/main.py
  agentstated log 3f2a --from 48211 --limit 10
  agentstated log 3f2a --json | jq -r '.[] | select(.tool == "Bash") | .text'
"""

import json
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec

from agentstated.agents.events import Event, EventKind
from agentstated.cli import filters, selection, terminal
from agentstated.errors import Exit, NotFoundError, UsageError
from agentstated.review.conversation import Conversation
from agentstated.settings import Settings

SHOWN_LINES = 12
SHOWN_CHARACTERS = 2000
_HEADINGS: dict[EventKind, tuple[str, terminal.Style]] = {
    "prompt": ("user", "green"),
    "reply": ("assistant", "blue"),
    "thinking": ("thinking", "dim"),
    "tool_call": ("tool", "cyan"),
    "tool_result": ("result", "dim"),
    "subagent": ("subagent", "magenta"),
    "compaction": ("compaction", "yellow"),
    "system": ("system", "dim"),
}


def configure(parser: ArgumentParser) -> None:
    selection.add_session(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the session closes")
    parser.add_argument("--from", dest="start", metavar="POSITION", help="start at the event printed as @N")
    parser.add_argument("--limit", metavar="N", type=filters.count, help="stop after N events")
    parser.add_argument("--tail", metavar="N", type=filters.count, help="only the last N events")
    when = "such as 2027-01-31T14:30, or an age such as 10m"
    parser.add_argument("--since", metavar="WHEN", type=filters.moment, help=f"from this time on, {when}")
    parser.add_argument("--until", metavar="WHEN", type=filters.moment, help="up to this time")
    parser.add_argument("--path", help="only the tool calls that changed this file, shell commands included")
    parser.add_argument("--full", action="store_true", help="do not shorten tool input and output")
    parser.add_argument("--json", action="store_true", help="an array of events; with --follow, one a line")


def run(args: Namespace, settings: Settings) -> int:
    if args.follow and (args.at or args.before or args.until is not None):
        raise UsageError("--follow reads up to the present, so it cannot go with --at, --before or --until")
    if args.path and args.follow:
        raise UsageError("--path cannot go with --follow")
    session, point = selection.chosen(args, settings)
    conversation = Conversation(session, session.state(point))

    def events() -> Iterator[Event]:
        start = args.start and args.start.removeprefix("@")
        if args.path:
            found = _changing(conversation, args.path, start=start, since=args.since, until=args.until)
            yield from deque(found, args.tail)
            return
        yield from conversation.events(start=start, since=args.since, until=args.until, tail=args.tail)
        if args.follow:
            sys.stdout.flush()
            yield from conversation.follow(_flush_and_wait)

    chosen = islice(events(), args.limit)
    if args.json and not args.follow:
        _print_array(chosen, args.full)
    else:
        for event in chosen:
            print(_json(event, args.full) if args.json else _readable(event, full=args.full))
    sys.stdout.flush()
    if conversation.faults:
        terminal.warn(f"passed over {conversation.faults}")
    for container, reason in conversation.gaps.items():
        terminal.warn(f"the last writes of container {container[:12]} may be missing: {reason}")
    return Exit.PARTIAL if conversation.passed_over["thinned"] else Exit.OK


def _changing(
    conversation: Conversation, path: str, *, start: str | None, since: float | None, until: float | None
) -> Iterator[Event]:
    """The calls that changed a file, or may have. Any doubt goes to stderr."""
    from agentstated.review import blame, files

    stored = files.ever_stored(conversation.state, path)
    authors = blame.authors(conversation, stored)
    if not authors and stored not in conversation.state.files:
        raise NotFoundError(f"no checkpoint holds a file {path}: `agentstated show --files` lists them")
    for author in authors:
        if author.doubt:
            who = f"call {author.number or author.call}" if author.call else "unknown"
            terminal.warn(f"the change in checkpoint {author.checkpoint} ({who}): {author.doubt}")
    calls = {call for author in authors for call in (author.call, *author.others)}
    found = conversation.events(start=start, since=since, until=until)
    return (event for event in found if event.kind == "tool_call" and event.call in calls)


def _flush_and_wait(seconds: float) -> None:
    sys.stdout.flush()
    time.sleep(seconds)


def _json(event: Event, full: bool) -> str:
    images = [{"type": image.type, "data": image.data if full else ""} for image in event.images]
    return json.dumps(msgspec.structs.asdict(event) | {"images": images})


def _print_array(events: Iterable[Event], full: bool) -> None:
    separator = "["
    for event in events:
        print(separator, _json(event, full), sep="\n", end="")
        separator = ","
    print("[]" if separator == "[" else "\n]")


def _label(event: Event) -> str:
    words = ["task" if event.kind == "prompt" and event.agent else _HEADINGS[event.kind][0]]
    if event.kind == "tool_call":
        words += (event.tool, f"#{event.number}" if event.number else event.call)
    words += (event.subagent, "failed" if event.error else "", "(not sent)" if event.unsent else "")
    if event.replaces:
        words.append(f"(rewound: all from @{event.replaces} to here was abandoned)")
    return " ".join(filter(None, words))


def _readable(event: Event, *, full: bool) -> str:
    label, style = _label(event), _HEADINGS[event.kind][1]
    when = time.strftime("%Y-%m-%d %H:%M:%S  ", time.localtime(event.time)) if event.time else ""
    owner = f"  in subagent {event.agent}" if event.agent else ""
    heading = terminal.paint(terminal.safe(label), "red" if event.error else style)
    heading += terminal.paint(f"  {when}@{event.position}{owner}", "dim")
    texts = [f"{name}: {value}" for name, value in event.input.items()] or [event.text]
    if not full and event.kind not in ("prompt", "reply"):
        texts = list(map(_shortened, texts))
    # Text is always indented, so that it cannot pass for a heading.
    body = terminal.safe("\n".join(texts).rstrip().replace("\r\n", "\n"), lines=True)
    margin = "  | " if event.agent else ""
    lines = [heading, *(f"  {line}" for line in body.split("\n") if body)]
    return "".join(f"{margin}{line}\n" for line in lines)


def _shortened(text: str) -> str:
    text = text.rstrip()
    kept = "\n".join(text[:SHOWN_CHARACTERS].split("\n")[:SHOWN_LINES])
    return text if kept == text else f"{kept}\n[{len(text) - len(kept):,} more characters: --full shows them]"
