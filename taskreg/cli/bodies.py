"""MessagePack values as JSON."""

from __future__ import annotations

import math
from datetime import datetime
from uuid import UUID

from msgpack import ExtType


def jsonable(value: object) -> object:
    """What JSON has no form for becomes an object whose one key names the type."""
    match value:
        case dict() if all(isinstance(key, str) for key in value):
            return {key: jsonable(item) for key, item in value.items()}
        case dict():
            return {"$map": [[jsonable(key), jsonable(item)] for key, item in value.items()]}
        case list():
            return [jsonable(item) for item in value]
        case bytes():
            return {"$bytes": value.hex()}
        case UUID():
            return {"$uuid": str(value)}
        case datetime():
            return {"$time": value.isoformat()}
        case ExtType():
            return {"$extension": [value.code, value.data.hex()]}
        case float() if not math.isfinite(value):
            return {"$float": str(value)}
    return value
