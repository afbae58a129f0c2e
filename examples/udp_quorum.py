"""3-of-5 writes to node processes, as FlatBuffers frames over a plain UDP socket that loses and repeats some.

Two nodes are killed, and writes go on. A third is killed, and they time out, saying who was silent.
"""

import asyncio
import random
import socket
import subprocess
import sys
import threading
import uuid
from contextlib import ExitStack, suppress

from taskreg import Kind, Message, RetryPolicy, TaskRegistry, TaskTimeout, majority

NAMES = ["a", "b", "c", "d", "e"]
RESEND = RetryPolicy(attempts=None, initial=0.01, maximum=0.05)


def serve(name):
    """One node: store each write and acknowledge it, over a bad network."""
    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.bind(("127.0.0.1", 0))
    print(sock.getsockname()[1], flush=True)
    chance = random.Random(name)
    store = {}
    while True:
        frame, caller = sock.recvfrom(65536)
        request = Message.decode(frame)
        store.update(request.body)
        ack = Message(request.transaction_id, sender=name).encode()
        for _ in range(chance.choices([0, 1, 2], weights=[1, 7, 2])[0]):
            sock.sendto(ack, caller)


class Writer(asyncio.DatagramProtocol):
    def __init__(self, tasks, ports):
        self.tasks = tasks
        self.ports = ports

    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, data, address):
        self.tasks.process_frame(data)

    def write(self, key, value, timeout):
        tid = uuid.uuid4()
        frame = Message(tid, kind=Kind.REQUEST, action="put", body={key: value}).encode()

        def send(node):
            self.transport.sendto(frame, ("127.0.0.1", self.ports[node]))

        return self.tasks.schedule_quorum(tid, majority(NAMES), send=send, retry=RESEND, timeout=timeout)


async def write_through_failures(nodes):
    ports = {name: int(node.stdout.readline()) for name, node in nodes.items()}

    def kill(name):
        nodes[name].kill()
        nodes[name].wait()
        print(f"killed {name}")

    async def write_some():
        writes = await asyncio.gather(*[writer.write(f"key-{n}", n, timeout=10) for n in range(50)])
        senders = sorted({ack.sender for acks in writes for ack in acks})
        print(f"{len(writes)} writes, each acknowledged by three of {', '.join(senders)}")

    async with TaskRegistry() as tasks:
        writer = Writer(tasks, ports)
        await asyncio.get_running_loop().create_datagram_endpoint(lambda: writer, local_addr=("127.0.0.1", 0))
        await write_some()
        kill("e")
        kill("d")
        await write_some()
        kill("c")
        try:
            await writer.write("last", 0, timeout=1)
        except TaskTimeout as error:
            print(f"a write timed out: {error}")
        print(f"{tasks.stats().duplicates} repeated acks were ignored")
        writer.transport.close()


def main():
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        nodes = {
            name: stack.enter_context(subprocess.Popen([sys.executable, __file__, name], **pipes)) for name in NAMES
        }
        asyncio.run(write_through_failures(nodes))


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        if len(sys.argv) == 1:
            main()
        else:
            threading.Thread(target=serve, args=(sys.argv[1],), daemon=True).start()
            # A node lives as long as its parent keeps this pipe open.
            sys.stdin.read()
