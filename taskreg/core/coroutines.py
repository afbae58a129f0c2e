"""Left uncompiled: mypyc's `await` passes a cancellation on in a form that Python 3.12 deprecates."""

from collections.abc import Awaitable


async def wait_for(awaitable: Awaitable[object]) -> object:
    return await awaitable
