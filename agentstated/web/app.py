"""The viewer's routes. It only reads, and `server.Guard` stands in front of it."""

import threading
from collections.abc import Callable
from pathlib import Path
from wsgiref.types import WSGIApplication

from bottle import Bottle, HTTPError, response, static_file

from agentstated.archive.archive import Archive
from agentstated.archive.layout import unescape
from agentstated.errors import Error, NotFoundError, UsageError
from agentstated.review.catalog import Catalog, Row
from agentstated.review.naming import short_workspaces
from agentstated.review.search import Match, search
from agentstated.settings import Settings
from agentstated.web import pages, parameters
from agentstated.web.moments import Moment, Moments
from agentstated.web.rendering import render

ROWS = 50
_HITS = 1000
_HITS_SHOWN = 3
_STATIC = Path(__file__).with_name("static")
_SESSION_PAGES: dict[str, Callable[[Moment], object]] = {
    "/session": pages.conversation,
    "/files": pages.file_list,
    "/file": pages.file,
    "/changes": pages.changes,
    "/details": pages.details,
    "/hit": pages.search_hit,
    "/then": pages.file_then,
    "/raw": pages.download,
    "/pulse": pages.pulse,
}


def make_app(archive: Archive, settings: Settings) -> WSGIApplication:
    app, moments, searching = Bottle(), Moments(archive), threading.Lock()

    def of_session(page: Callable[[Moment], object]) -> Callable[[], object]:
        def answer() -> object:
            branch, at = parameters.text("branch") or None, parameters.text("at") or None
            return page(moments.open(unescape(parameters.text("id")), branch, at))

        return answer

    def sessions() -> bytes:
        query, workspace = parameters.text("q").strip(), parameters.text("workspace") or None
        limit = None if query else int(parameters.number("skip") or 0) + ROWS + 1
        rows = Catalog(archive, settings).rows(workspace, limit=limit)
        hits: dict[str, list[Match]] = {}
        notes: list[str] = []
        if query:
            with searching:
                hits, notes = _search(archive, settings, query, workspace)
            rows = [row for row in rows if row.id in hits or _describes(query, row)]
        part, later = parameters.page(len(rows), ROWS)
        names = short_workspaces(row.workspace for row in rows)
        values = {
            "names": names,
            "query": query,
            "workspace": workspace,
            "hits": hits,
            "notes": notes,
            "later": later,
        }
        return b"".join(render("sessions", store=archive.store.url, rows=rows[part], **values))

    app.install(_explained)
    app.get("/", callback=sessions)
    app.get("/static/<name>", callback=lambda name: static_file(name, _STATIC))
    for path, page in _SESSION_PAGES.items():
        app.get(path, callback=of_session(page))
    app.default_error_handler = _unexpected
    application: WSGIApplication = app
    return application


def _search(
    archive: Archive, settings: Settings, query: str, workspace: str | None
) -> tuple[dict[str, list[Match]], list[str]]:
    found = search(archive, settings, query, ignore_case=True, workspace=workspace, per_file=1, limit=_HITS)
    hits: dict[str, list[Match]] = {}
    for match in found.matches:
        if len(shown := hits.setdefault(match.session, [])) < _HITS_SHOWN:
            shown.append(match)
    notes = [f"Only the first {_HITS:,} files that match are counted."] if found.truncated else []
    if found.problems:
        notes.append(f"Sessions that could not be searched in full: {len(found.problems)}.")
    return hits, notes


def _describes(query: str, row: Row) -> bool:
    names = (row.id, row.title, row.workspace, *(f"{key}={value}" for key, value in row.tags.items()))
    return any(query.casefold() in name.casefold() for name in names)


def _explained(route: Callable[..., object]) -> Callable[..., object]:
    def answer(**arguments: str) -> object:
        try:
            return route(**arguments)
        except Error as error:
            response.status = (
                404 if isinstance(error, NotFoundError) else 400 if isinstance(error, UsageError) else 502
            )
            return b"".join(render("problem", message=str(error)))

    return answer


def _unexpected(error: HTTPError) -> bytes:
    return b"".join(render("problem", message=error.status_line))
