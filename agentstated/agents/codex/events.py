"""What the lines of a rollout mean to a reader."""

import json
import re
import shlex
from collections.abc import Callable, Collection, Iterator

from agentstated.agents.codex import locations, records
from agentstated.agents.codex.records import CALLS, RESULTS, Record, text_of
from agentstated.agents.decoding import field_of, items_of
from agentstated.agents.events import Charge, Event, Image, Line, Tokens, Transcripts, image, without_colours
from agentstated.agents.steps import Step
from agentstated.paths import absolute

_TYPES = (
    *("session_meta", "response_item", "event_msg", "turn_context"),
    *("world_state", "token_usage_record", "compacted"),
)
_READ_ONLY = ("view_image", "update_plan", "get_goal", "request_user_input", "list_dir", "read_file")
_GIST = ("cmd", "command", "message", "path", "chars", "query", "input")
_EXIT_CODE = re.compile(r"(?m)^(?:Process exited with code|Exit code:) (-?[0-9]{1,10})$")
# As when a rule forbids the command.
_REFUSED = re.compile(r"\w+ (?:verification )?failed: ")
# The exit code is among the lines that Codex puts before a command's output.
_PREAMBLE = 200


def read_line(line: bytes) -> Line:
    if not (found := records.record(line)):
        return Line(fault="torn" if line.strip() else None)
    return Line(
        time=found.time,
        events=tuple(_events(found)),
        charges=tuple(_charges(found)),
        fault=None if found.type in _TYPES else "unknown",
        model=text_of(found.payload.get("model")) if found.type == "turn_context" else "",
    )


def steps(line: bytes) -> Iterator[Step]:
    if not (found := records.record(line)):
        return
    if found.kind in CALLS:
        yield Step("call", found.time, found.call, _tool(found))
    elif found.kind in RESULTS:
        yield Step("result", found.time, found.call, subagent=found.subagent)
    elif found.is_reply:
        yield Step("reply", found.time)
    elif found.prompt is not None:
        yield Step("prompt", found.time)


def transcripts(main: str, stored: Collection[str], first_line: Callable[[str], bytes]) -> Transcripts:
    names = {path: name for path in sorted(stored) if (name := locations.rollout_name(path))}
    own = names.pop(main, None)
    by_rollout = {name.rollout: path for path, name in names.items()}
    inherited: list[tuple[str, int]] = []
    path = main
    while by_rollout and (base := records.header(first_line(path)).base) and base[0] in by_rollout:
        path = by_rollout.pop(base[0])
        inherited.insert(0, (path, base[1]))
    threads = {name.thread for name in (own, *(names[path] for path, _ in inherited)) if name}
    subagents = {name.thread: path for path, name in names.items() if name.thread not in threads}
    return Transcripts(subagents, tuple(inherited))


def _events(found: Record) -> Iterator[Event]:
    kind, payload, time = found.kind, found.payload, found.time
    if kind in CALLS:
        yield _call(found)
    elif kind in RESULTS:
        output = payload.get("output")
        text = without_colours(text_of(output))
        code = _EXIT_CODE.search(text, 0, _PREAMBLE)
        failed = bool(int(code[1]) if code else _REFUSED.match(text))
        if subagent := found.subagent:
            yield Event("subagent", time=time, call=found.call, subagent=subagent)
        yield Event("tool_result", text, time, call=found.call, error=failed, images=tuple(_images(output)))
    elif found.is_reply:
        yield Event("reply", text_of(payload.get("content")), time)
    elif (prompt := found.prompt) is not None:
        yield Event("prompt", prompt, time)
    elif kind == "reasoning" and (thought := text_of(payload.get("summary"))):
        yield Event("thinking", thought, time)
    elif kind == "compacted":
        yield Event("compaction", text_of(payload.get("message")), time)
    elif kind == "web_search_call":
        yield Event("system", f"searched the web: {text_of(field_of(payload, 'action', 'query'))}", time)
    elif kind == "turn_aborted":
        yield Event("system", "the turn was interrupted", time)
    elif kind == "task_complete" and (error := text_of(field_of(payload, "error", "message"))):
        yield Event("system", error, time, error=True)


def _tool(call: Record) -> str:
    return text_of(call.payload.get("name"))[:200] or "shell"


def _call(found: Record) -> Event:
    arguments, tool, patched = found.arguments, _tool(found), list(found.patched)
    gist = next((arguments[name] for name in _GIST if arguments.get(name)), "")
    words = shlex.join(map(str, gist)) if isinstance(gist, list) else text_of(gist)
    folder = text_of(arguments.get("workdir"))
    return Event(
        "tool_call",
        ", ".join(patched) or words,
        found.time,
        call=found.call,
        tool=tool,
        input={name: v if isinstance(v, str) else json.dumps(v) for name, v in arguments.items()},
        paths=tuple(filter(None, (absolute(path, folder) for path in patched))),
        writes=bool(patched),
        read_only=tool in _READ_ONLY,
    )


def _images(parts: object) -> Iterator[Image]:
    for part in items_of(parts):
        media_type, _, data = text_of(field_of(part, "image_url")).partition(";base64,")
        if found := image(media_type.removeprefix("data:"), data):
            yield found


def _charges(found: Record) -> Iterator[Charge]:
    def count(name: str) -> int:
        value = field_of(found.payload, "usage", name)
        return value if isinstance(value, int) and 0 <= value < 2**48 else 0

    if found.type == "token_usage_record" and (response := text_of(found.payload.get("response_id"))):
        # Codex counts the cached tokens among the input.
        read, written = count("cached_input_tokens"), count("cache_write_input_tokens")
        fresh = max(count("input_tokens") - read - written, 0)
        yield Charge(response, "", Tokens(fresh, count("output_tokens"), read, written))
