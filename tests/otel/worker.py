"""Another process, which prints its spans as JSON. `worker.py node NAME` serves; `worker.py jobs URL` runs jobs."""

import asyncio
import sys

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from taskreg.cluster import Node
from taskreg.jobs import Scheduler
from taskreg.otel import instrument

tracer = trace.get_tracer("worker")


def work(argument):
    tracer.start_span("the user's own").end()


async def main(role, name):
    if role == "node":
        part = Node(name, "tcp://127.0.0.1:0")
        part.handler("put")(work)
    else:
        part = Scheduler(store=name)
        part.handler("ship")(work)
    instrument(part)  # before there is a provider
    provider = TracerProvider()
    exporter = ConsoleSpanExporter(formatter=lambda span: span.to_json(indent=None) + "\n")
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    async with part:
        print(getattr(part, "url", ""), flush=True)
        await asyncio.to_thread(sys.stdin.read)


asyncio.run(main(*sys.argv[1:]))
