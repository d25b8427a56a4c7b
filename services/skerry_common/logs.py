"""Logs: one JSON object on each line of standard error, whatever a message holds."""

import json
import logging
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from types import MappingProxyType, TracebackType

from opentelemetry import trace

from skerry.errors import SkerryError
from skerry_common import ids

_MAX_TEXT_LENGTH = 8192
# Two texts of that length, with every character escaped as a surrogate pair, fit with room over.
MAX_LINE_BYTES = 32 * _MAX_TEXT_LENGTH

_log = logging.getLogger(__name__)
_subjects: ContextVar[Mapping[str, str]] = ContextVar("subjects", default=MappingProxyType({}))


def configure(service: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(service))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    sys.excepthook = _log_the_end
    threading.excepthook = lambda failure: _log.error("a thread failed", exc_info=failure.exc_value)


def ignore(logger: logging.Logger, *kinds: type[BaseException]) -> None:
    """Drops that logger's records of such exceptions."""
    logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], kinds)))


def note(**subjects: str) -> None:
    """Says which `sandbox` or `node` this task, and any that it starts, is working on."""
    _subjects.set({**_subjects.get(), **subjects})


def note_sandbox_of(request: object) -> None:
    for field in ("sandbox_id", "machine_id", "sandbox"):
        if _is_sandbox_id(id := getattr(request, field, "")):
            note(sandbox=id)
            return


def words_of(line: str) -> str:
    """What a line says, for an operator. One that another program wrote is left as it is."""
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(line)["message"])
    return line


class _Formatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": _shortened(record.getMessage()),
            **_subjects.get(),
        }
        # A loop that works through many says which one it means in the line itself.
        if named := [each for each in record.args or () if _is_sandbox_id(each)]:
            fields["sandbox"] = str(named[0])
        if node := getattr(record, "node", ""):
            fields["node"] = node
        if (span := trace.get_current_span().get_span_context()).is_valid:
            fields |= {"trace_id": f"{span.trace_id:032x}", "span_id": f"{span.span_id:016x}"}
        fields["logger"] = record.name
        if record.exc_info:
            fields["exception"] = _shortened(self.formatException(record.exc_info))
        return json.dumps(fields)


def _is_sandbox_id(value: object) -> bool:
    return isinstance(value, str) and ids.has_form(ids.SANDBOX_PREFIX, value)


def _shortened(text: str) -> str:
    half = _MAX_TEXT_LENGTH // 2
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:half]} [...] {text[-half:]}"


def _log_the_end(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
    """The supervisor shows a service's last line to the operator."""
    if isinstance(error, SkerryError):
        _log.critical("%s", error)
    else:
        _log.critical("%s: %s", kind.__name__, error, exc_info=error)
