"""The web example as its user would run it: under gunicorn, and from tests that each have a new loop."""

import json
import os
import re
import runpy
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import pytest
from fastapi.testclient import TestClient
from jobs.helpers import until
from programs import ROOT

EXAMPLE = ROOT / "examples" / "web_service.py"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def started(stack, *arguments, **keywords):
    process = stack.enter_context(subprocess.Popen([sys.executable, *arguments], text=True, **keywords))
    stack.callback(process.terminate)
    return process


@pytest.fixture
def replicas(stack, tmp_path, monkeypatch):
    monkeypatch.setenv("TASKREG_STORE", f"sqlite:///{tmp_path}/jobs.db")
    processes = {name: started(stack, EXAMPLE, name, "tcp://127.0.0.1:0", stdout=subprocess.PIPE) for name in "abc"}
    urls = {name: process.stdout.readline().strip() for name, process in processes.items()}
    monkeypatch.setenv("REPLICAS", json.dumps(urls))
    return processes


def test_module_level_objects_serve_one_loop_after_another(replicas):
    service = runpy.run_path(str(EXAMPLE))

    def put_on_a_new_loop():
        with TestClient(service["app"]) as client:
            assert [job.id for job in service["jobs"].snapshot()] == ["census"]
            return client.put("/keys/colour", params={"value": "red"})

    def kill(name):
        replicas[name].kill()
        replicas[name].wait()

    assert len(put_on_a_new_loop().json()["stored_on"]) == 2
    kill("a")
    assert put_on_a_new_loop().json()["stored_on"] == ["b", "c"]
    kill("b")
    refusal = put_on_a_new_loop()
    assert refusal.status_code == 503 and "unreachable" in refusal.json()["detail"]
    assert service["tasks"].stats().pending == 0


@pytest.mark.skipif(sys.platform == "win32", reason="gunicorn needs fork")
def test_four_preloaded_workers_write_and_run_each_census_once(replicas, stack, tmp_path):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    log = tmp_path / "log"
    options = [
        "--pythonpath",
        str(EXAMPLE.parent),
        "--preload",
        "--workers",
        "4",
        "--worker-class",
        "uvicorn_worker.UvicornWorker",
    ]
    server = started(
        stack,
        *["-m", "gunicorn", "web_service:app", *options, "--bind", f"fd://{listener.fileno()}"],
        env=os.environ | {"CENSUS": "* * * * * *", "HOME": str(tmp_path)},
        cwd=tmp_path,
        pass_fds=[listener.fileno()],
        stdout=stack.enter_context(log.open("a")),
        stderr=subprocess.STDOUT,
    )
    until(lambda: log.read_text().count("Application startup complete") == 4)

    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    client = stack.enter_context(httpx2.Client(base_url=url, headers={"Connection": "close"}, trust_env=False))
    threads = stack.enter_context(ThreadPoolExecutor(16))
    workers = set()

    def all_workers_have_written():
        for reply in threads.map(lambda key: client.put(f"/keys/{key}", params={"value": "v"}), range(64)):
            workers.add(reply.raise_for_status().json()["worker"])
        return len(workers) == 4

    until(all_workers_have_written)
    until(lambda: log.read_text().count(": 64 keys") >= 2)
    server.terminate()
    assert server.wait() == 0
    assert set(Counter(re.findall(r"census for (.*): ", log.read_text())).values()) == {1}
    assert "Traceback" not in log.read_text()
