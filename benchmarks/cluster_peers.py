"""The servers of benchmarks/cluster.py, and what a careful programmer writes instead of a Node.

The baselines have no validation, replay cache or statistics. Do not slow them down.
As a script: `cluster_peers.py KIND URL NAME...` serves those names, prints their URLs, and ends with its input.
"""

import asyncio
import itertools
import json
import os
import sys
import threading

import msgpack
import nats
import uvloop
import zmq

from taskreg.cluster import Node


def put(body):
    return {"stored": body["key"]}


class NatsRequests:
    """One `nc.request` for each member, under `as_completed`."""

    async def open(self, url, urls):
        self.client = await nats.connect(url)
        self.subjects = [f"plain.{name}" for name in urls]

    async def ask(self, needed, body):
        data = msgpack.packb(body)
        requests = [asyncio.ensure_future(self.client.request(subject, data, 10)) for subject in self.subjects]
        acks = []
        for request in asyncio.as_completed(requests):
            try:
                acks.append(await request)
            except nats.errors.NoRespondersError:
                continue
            if len(acks) == needed:
                return acks
        raise ConnectionError("no quorum")

    async def close(self):
        await self.client.close()


class ZmqFanout:
    """A DEALER for each member, read without zmq.asyncio's futures; a dict, and a timer for each quorum."""

    async def open(self, url, urls):
        self.loop = asyncio.get_running_loop()
        self.context = zmq.Context()
        self.waiting = {}
        self.ids = itertools.count()
        self.is_drain_due = False
        self.sockets = [self.context.socket(zmq.DEALER) for _ in urls]
        for socket, address in zip(self.sockets, urls.values(), strict=True):
            socket.connect(address)
            self.loop.add_reader(socket.FD, self.drain, socket)

    async def ask(self, needed, body):
        tid = next(self.ids).to_bytes(8)
        data = tid + msgpack.packb(body)
        future = self.loop.create_future()
        self.waiting[tid] = future, needed, []
        for socket in self.sockets:
            try:  # noqa: SIM105
                socket.send(data, 1)
            except zmq.Again:
                pass
        if not self.is_drain_due:
            # The descriptor is edge-triggered, and a send can swallow the edge.
            self.is_drain_due = True
            self.loop.call_soon(self.drain_all)
        timer = self.loop.call_later(10, future.cancel)
        try:
            return await future
        finally:
            timer.cancel()

    def drain_all(self):
        self.is_drain_due = False
        for socket in self.sockets:
            self.drain(socket)

    def drain(self, socket):
        try:
            while True:
                data = socket.recv(1)
                state = self.waiting.get(data[:8])
                if state is not None:
                    future, needed, acks = state
                    acks.append(data)
                    if len(acks) == needed:
                        del self.waiting[data[:8]]
                        future.set_result(acks)
        except zmq.Again:
            pass

    async def close(self):
        for socket in self.sockets:
            self.loop.remove_reader(socket.FD)
        self.context.destroy(linger=0)


def announce(urls):
    print(json.dumps(urls), flush=True)


async def serve_nodes(url, names):
    async def put_async(request):
        return put(request.body)

    nodes = [Node(name, url) for name in names]
    for node in nodes:
        node.handler("def")(lambda request: put(request.body))
        node.handler("async def")(put_async)
        node.handler("thread", thread=True)(lambda request: put(request.body))
        await node.start()
    announce({node.name: node.url for node in nodes})
    await asyncio.Event().wait()


async def serve_nats(url, names):
    async def respond(message):
        await message.respond(msgpack.packb(put(msgpack.unpackb(message.data))))

    for name in names:
        client = await nats.connect(url)
        await client.subscribe(f"plain.{name}", cb=respond)
        await client.flush()
        await client.flush()
    announce(dict.fromkeys(names, url))
    await asyncio.Event().wait()


def serve_zmq(names):
    sockets = [zmq.Context.instance().socket(zmq.ROUTER) for _ in names]
    ports = [socket.bind_to_random_port("tcp://127.0.0.1") for socket in sockets]
    announce({name: f"tcp://127.0.0.1:{port}" for name, port in zip(names, ports, strict=True)})
    poller = zmq.Poller()
    for socket in sockets:
        poller.register(socket, zmq.POLLIN)
    # A lone socket is simply blocked on.
    alone = [(sockets[0], 0)] if len(sockets) == 1 else None
    while True:
        for socket, _ in alone or poller.poll():
            caller, data = socket.recv(), socket.recv()
            socket.send(caller, 2)
            socket.send(data[:8] + msgpack.packb(put(msgpack.unpackb(data[8:]))))


def exit_with_input():
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    kind, url, *names = sys.argv[1:]
    threading.Thread(target=exit_with_input, daemon=True).start()
    if kind == "zmq":
        serve_zmq(names)
    else:
        uvloop.run((serve_nodes if kind == "node" else serve_nats)(url, names))
