"""Notice a message handler that takes too long, while it is still running."""

import asyncio

from taskreg import TaskRegistry

tasks = TaskRegistry()


async def handle(message):
    with tasks.schedule_delayed(0.1, print, f"still handling {message['name']} after 0.1 s"):
        await asyncio.sleep(message["work"])
    print("handled", message["name"])


async def main():
    await handle({"name": "ping", "work": 0})
    await handle({"name": "rebuild", "work": 0.4})


asyncio.run(main())
