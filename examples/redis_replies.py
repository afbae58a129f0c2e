"""Request and reply over Redis, from a web service with several workers.

python redis_replies.py &                       # the back end, which takes requests from a list
uvicorn redis_replies:app --workers 2
curl -X PUT 'localhost:8000/seats/12?passenger=ann'

A registry is one process's memory, so a reply must reach the very worker that waits for it. If the workers took
replies from one shared list, half of them would go to the wrong one, and those requests would time out although the
work was done. So each worker listens on a channel of its own, and names it in each request.
"""

import asyncio
import os
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException
from redis.asyncio import Redis
from redis.asyncio.client import PubSub
from redis.exceptions import ConnectionError as RedisDown

from taskreg import ErrorCode, Kind, Message, Status, TaskError, TaskRegistry

URL = os.environ.get("REDIS_URL", "redis://127.0.0.1:6379")
TIMEOUT = float(os.environ.get("REPLY_TIMEOUT", "2"))
REQUESTS = "seats:requests"

tasks = TaskRegistry()


async def route_replies(subscription: PubSub) -> None:
    while True:
        try:
            reply = await subscription.get_message(ignore_subscribe_messages=True, timeout=1)
        except RedisDown:
            await asyncio.sleep(0.1)  # the next call connects and subscribes again
        else:
            if reply is not None:
                tasks.process_frame(reply["data"])


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # Named here and not at import, which a server that preloads the app does once for all its workers.
    app.state.channel = f"seats:replies:{uuid.uuid4()}"
    async with Redis.from_url(URL) as app.state.redis, app.state.redis.pubsub() as subscription:
        await subscription.subscribe(app.state.channel)
        await subscription.get_message(timeout=None)  # Redis has confirmed it, so no reply can be missed
        routing = asyncio.create_task(route_replies(subscription))
        yield
        routing.cancel()
        await asyncio.wait([routing])


app = FastAPI(lifespan=lifespan)


@app.put("/seats/{seat}")
async def book(seat: int, passenger: str) -> dict[str, object]:
    request = Message(uuid.uuid4(), kind=Kind.REQUEST, sender=app.state.channel, body=[seat, passenger])
    waiting = tasks.expect(request.transaction_id, timeout=TIMEOUT)  # first, since the reply may beat the next await
    try:
        await app.state.redis.rpush(REQUESTS, request.encode())
        reply = await waiting
    except TaskError as error:
        # After a timeout the seat may still be booked, so booking it again for the same passenger is harmless.
        raise HTTPException(409 if error.code is ErrorCode.REFUSED else 504, str(error)) from error
    except RedisDown as error:
        raise HTTPException(503, "Redis is down") from error
    finally:
        waiting.cancel()
    return {"booked": reply.body, "worker": os.getpid()}


async def back_end() -> None:
    seats: dict[int, str] = {}
    async with Redis.from_url(URL) as redis:
        while True:
            if popped := await redis.blpop([REQUESTS], timeout=1):
                request = Message.decode(popped[1])
                seat, passenger = request.body_as(tuple[int, str])
                if seats.setdefault(seat, passenger) == passenger:
                    reply = Message(request.transaction_id, body=[seat, passenger])
                else:
                    reply = Message(request.transaction_id, status=Status.REFUSED, body="that seat is taken")
                await redis.publish(request.sender, reply.encode())


if __name__ == "__main__":
    asyncio.run(back_end())
