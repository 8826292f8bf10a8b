"""Logs go to stderr: readable on a terminal, and one JSON object a line anywhere else."""

import os
import sys
import warnings
from collections.abc import MutableMapping
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

# For commands. The daemon has its `log_level` setting.
default_level = "warning"


@cache
def log() -> "FilteringBoundLogger":
    """The process's logger, set up at its first use: importing structlog takes longer than a small `sync`."""
    import structlog

    if not structlog.is_configured():
        configure(os.environ.get("AGENTSTATED_LOG_LEVEL", default_level))
    logger: FilteringBoundLogger = structlog.get_logger()
    return logger


def configure(level: str = "info") -> None:
    import structlog

    processors: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
    ]
    # Both branches use Python's plain tracebacks: richer ones show local variables, which hold secrets.
    if sys.stderr.isatty():
        processors += [
            structlog.processors.TimeStamper("%H:%M:%S", utc=False),
            structlog.processors.format_exc_info,
            _escape_controls,
            structlog.dev.ConsoleRenderer(
                colors=not os.environ.get("NO_COLOR"), exception_formatter=structlog.dev.plain_traceback
            ),
        ]
    else:
        processors += [
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(default=str),
        ]
    # A library's warning would otherwise put a line that is not JSON among the others.
    warnings.showwarning = lambda message, *_, **__: log().debug("a library warns", cause=str(message))
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: structlog.WriteLogger(sys.stderr),
    )


def _escape_controls(_logger: object, _method: str, event: MutableMapping[str, Any]) -> dict[str, Any]:
    """File names and labels come from containers, and must not drive the terminal or forge a line."""
    escaped = {name: _printable(str(value)) for name, value in event.items()}
    if "exception" in event:
        escaped["exception"] = "\n  ".join(map(_printable, event["exception"].split("\n")))
    return escaped


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
