"""A FastAPI service that writes to a majority of replicas, and has one durable job however many workers it has.

python web_service.py a tcp://127.0.0.1:7001 &    # a replica; likewise b on 7002 and c on 7003
gunicorn web_service:app --preload --workers 4 --worker-class uvicorn_worker.UvicornWorker
curl -X PUT 'localhost:8000/keys/colour?value=red'
"""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException

from taskreg import Message, RetryPolicy, TaskError, TaskRegistry, majority
from taskreg.cluster import Node
from taskreg.jobs import Scheduler, current_job

LOCAL = {"a": "tcp://127.0.0.1:7001", "b": "tcp://127.0.0.1:7002", "c": "tcp://127.0.0.1:7003"}
REPLICAS: dict[str, str] = json.loads(os.environ.get("REPLICAS", "null")) or LOCAL

# Making these starts nothing, so it is safe before the fork. With no URL, the node only dials out.
tasks = TaskRegistry()
node = Node("web", peers=REPLICAS, registry=tasks)
jobs = Scheduler(store=os.environ.get("TASKREG_STORE", "sqlite:///jobs.db"))


@jobs.handler("census")
async def census() -> None:
    replies = await node.request(majority(REPLICAS), "count", retry=RetryPolicy(), timeout=5)
    print(f"census for {current_job().scheduled_for}: {max(reply.body for reply in replies)} keys", flush=True)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with node, jobs:
        # Every worker declares it, and one runs each occurrence. With replace, a deploy can change the schedule.
        jobs.schedule_durable("census", "census", cron=os.environ.get("CENSUS", "@daily"), replace=True)
        yield


app = FastAPI(lifespan=lifespan)


@app.put("/keys/{key}")
async def put(key: str, value: str) -> dict[str, object]:
    try:
        acks = await node.request(majority(REPLICAS), "put", {key: value}, timeout=2)
    except TaskError as error:
        raise HTTPException(503, str(error)) from error
    return {"stored_on": sorted(ack.sender for ack in acks), "worker": os.getpid()}


async def replica(name: str, url: str) -> None:
    data: dict[str, str] = {}
    server = Node(name, url)

    @server.handler("put")
    def store(request: Message) -> None:
        data.update(request.body)

    @server.handler("count")
    def count(request: Message) -> int:
        return len(data)

    async with server:
        print(server.url, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(replica(*sys.argv[1:]))
