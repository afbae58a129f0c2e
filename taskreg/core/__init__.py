"""The registry's logic. It does no I/O, starts no thread and imports no asyncio: a driver tells it the time."""
