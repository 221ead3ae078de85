"""The daemon's log: text for people, or a JSON object a line."""

import json
import logging
import sys
import threading
from datetime import UTC, datetime

from kvtier.core.text import printable
from kvtier.server.config.settings import Settings

log = logging.getLogger(__name__)

# Whatever else a record has came from `extra=`.
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        # A traceback is indented, so that no exception's text can pass for a record.
        return "\n  ".join(map(printable, super().format(record).split("\n")))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "template": str(record.msg),
        }
        for key, value in vars(record).items():
            if key not in _STANDARD:
                line.setdefault(key, value)
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def start_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if settings.log_format == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("kvtier").setLevel(settings.log_level.upper())
    # Python would print these itself, in a form that a log collector can't parse.
    logging.captureWarnings(True)
    sys.excepthook = lambda kind, error, traceback: _log_crash(error)
    threading.excepthook = lambda crash: _log_crash(crash.exc_value)


def _log_crash(error: BaseException | None) -> None:
    log.critical("the thread %s failed", threading.current_thread().name, exc_info=error)
