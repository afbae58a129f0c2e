"""`with node:` in a threaded Flask application, which gunicorn loads once and then forks."""

import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.request import ProxyHandler, build_opener

import pytest

from taskreg.cluster import Node

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="gunicorn needs fork")

APPLICATION = """
import atexit, json, os
from flask import Flask
from taskreg import TaskError, majority
from taskreg.cluster import Node

settings = json.loads(os.environ["SETTINGS"])
node = Node("web", settings["url"], peers=settings["peers"], cluster="flask")
replicas = majority(settings["peers"])
app = Flask(__name__)

if settings["style"] == "at import":
    node.__enter__()
    atexit.register(node.__exit__, None, None, None)
# The master uses the node before it forks.
with node:
    node.request(replicas, "put", 0).result()


def write(number):
    try:
        acks = node.request(replicas, "put", number, timeout=60).result()
    except TaskError as error:
        return {"pid": os.getpid(), "error": str(error)}
    return {"pid": os.getpid(), "stored": [ack.body for ack in acks]}


@app.get("/put/<int:number>")
def put(number):
    if settings["style"] == "at import":
        return write(number)
    with node:
        return write(number)
"""


def replica(name, url, seen):
    node = Node(name, url, cluster="flask")

    @node.handler("put")
    def put(request):
        seen.append((name, request.body))
        return request.body

    return node


@pytest.mark.parametrize(("transport", "style"), [("tcp", "at import"), ("nats", "at import"), ("tcp", "in each view")])
def test_every_thread_of_every_worker_gets_its_own_answers(transport, style, request, tmp_path, monkeypatch):
    broker = request.getfixturevalue("broker").url if transport == "nats" else None
    (tmp_path / "web.py").write_text(APPLICATION)
    seen, workers = [], set()
    with ExitStack() as stack:
        replicas = [stack.enter_context(replica(name, broker or "tcp://127.0.0.1:0", seen)) for name in "abc"]
        peers = {node.name: node.url for node in replicas}
        monkeypatch.setenv("SETTINGS", json.dumps({"url": broker, "peers": peers, "style": style}))
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        options = ["--preload", "--workers=2", "--threads=4", f"--bind=fd://{listener.fileno()}", "web:app"]
        with open(tmp_path / "log", "w") as log:
            command = [sys.executable, "-m", "gunicorn", *options]
            server = subprocess.Popen(command, cwd=tmp_path, pass_fds=[listener.fileno()], stderr=log)
        stack.enter_context(server)
        stack.callback(server.send_signal, signal.SIGTERM)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"

        def put(number):
            with build_opener(ProxyHandler({})).open(f"{address}/put/{number}", timeout=60) as response:
                answer = json.load(response)
            workers.add(answer.pop("pid"))
            assert answer == {"stored": [number, number]}

        with ThreadPoolExecutor(8) as pool:
            first, deadline = 1, time.monotonic() + 60
            while len(workers) < 2 or first < 80:
                assert time.monotonic() < deadline, "only one worker answered"
                list(pool.map(put, range(first, first := first + 40)))
    assert server.returncode == 0 and server.pid not in workers
    assert len(seen) == len(set(seen))
    assert "Traceback" not in (tmp_path / "log").read_text()
