"""Turns what agents wrote into HTML in which nothing runs and nothing loads."""

import posixpath
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markdown_it import MarkdownIt
from markupsafe import Markup

from agentstated.agents.events import Event
from agentstated.archive.layout import escape, unescape
from agentstated.review.naming import short_workspace
from agentstated.units import format_size

# Longer text is shown plain: parsing Markdown costs far more than escaping it.
MAX_MARKDOWN = 50_000
_MAX_WAITING = 500


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


_MARKDOWN = _Markdown("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
_MARKDOWN.disable("image")
# A cell's alignment would be an inline style, which the page's policy forbids.
_MARKDOWN.add_render_rule("th_open", lambda *_: "<th>")
_MARKDOWN.add_render_rule("td_open", lambda *_: "<td>")


def markdown(text: str) -> Markup:
    if len(text) > MAX_MARKDOWN:
        return Markup("<pre>{}</pre>").format(text)
    return Markup(_MARKDOWN.render(text))


@dataclass
class Step:
    """An event and, for a tool call, its result."""

    event: Event
    result: Event | None = None


def steps(events: Iterable[Event]) -> Iterator[Step]:
    """Puts each result with its call, holding back only so many events to do it."""
    held: list[Step] = []
    calls: dict[tuple[str, str], Step] = {}
    for event in events:
        if event.kind == "tool_result" and (call := calls.pop((event.agent, event.call), None)):
            call.result = event
        else:
            held.append(Step(event))
            if event.kind == "tool_call":
                calls[event.agent, event.call] = held[-1]
        if not calls or len(held) >= _MAX_WAITING:
            yield from held
            held, calls = [], {}
    yield from held


def link(page: str, **query: object) -> str:
    """A relative address. Parameters that are None or empty are left out."""
    given = {name: value for name, value in query.items() if value is not None and value != ""}
    return f"./{page}?{urlencode(given, errors='backslashreplace')}".rstrip("?")


def _time(moment: float | datetime | None, style: str = "full") -> Markup:
    """In UTC; the viewer's script changes it to the browser's own zone."""
    if moment is None:
        return Markup()
    utc = moment if isinstance(moment, datetime) else datetime.fromtimestamp(moment, UTC)
    text = f"{utc:%H:%M:%S}" if style == "clock" else f"{utc:%Y-%m-%d %H:%M} UTC"
    stamp = utc.isoformat(timespec="seconds")
    return Markup('<time datetime="{0}" title="{0}" data-style="{1}">{2}</time>').format(stamp, style, text)


def _from_folder(text: str, folder: str) -> str:
    return text.removeprefix(unescape(folder) + "/") if folder else text


_TEMPLATES = Environment(
    loader=PackageLoader("agentstated.web", ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals.update(link=link)
_TEMPLATES.filters.update(
    markdown=markdown,
    size=format_size,
    time=_time,
    stored=escape,
    shown=lambda path: escape(path).replace("%25", "%"),
    from_folder=_from_folder,
    basename=posixpath.basename,
    short_workspace=short_workspace,
    quoted=shlex.quote,
    number="{:,}".format,
)


def render(template: str, /, **values: object) -> Iterator[bytes]:
    """File names need not be UTF-8: such bytes are spelt out."""
    for text in _TEMPLATES.get_template(f"templates/{template}.html").generate(values):
        yield text.encode(errors="backslashreplace")
