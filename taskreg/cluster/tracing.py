"""The W3C trace context of the request being handled, which the requests that its handler makes carry on."""

from contextvars import ContextVar
from typing import Final

# traceparent and tracestate
TRACE: Final[ContextVar[tuple[str, str]]] = ContextVar("taskreg.trace", default=("", ""))
