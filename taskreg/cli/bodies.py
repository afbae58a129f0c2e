"""Bodies and stored arguments as JSON, for the commands that show them."""

from __future__ import annotations

import math
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

from msgpack import ExtType


def jsonable(value: object) -> object:
    """What JSON has no form for becomes an object whose one key names the type."""
    match value:
        case dict() if all(isinstance(key, str) for key in value):
            return {key: jsonable(item) for key, item in value.items()}
        case dict():
            return {"$map": [[jsonable(key), jsonable(item)] for key, item in value.items()]}
        case ExtType():
            return {"$extension": [value.code, value.data.hex()]}
        case list() | tuple():
            return [jsonable(item) for item in value]
        case set() | frozenset():
            return {"$set": sorted((jsonable(item) for item in value), key=repr)}
        case bytes():
            return {"$bytes": value.hex()}
        case UUID():
            return {"$uuid": str(value)}
        case datetime():
            return {"$time": value.isoformat()}
        case date():
            return {"$date": value.isoformat()}
        case time():
            return {"$time_of_day": value.isoformat()}
        case timedelta():
            return {"$seconds": value.total_seconds()}
        case Decimal():
            return {"$decimal": str(value)}
        case float() if not math.isfinite(value):
            return {"$float": str(value)}
    return value
