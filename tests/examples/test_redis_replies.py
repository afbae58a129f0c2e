"""Two web workers share one back end through Redis, and each gets the replies to its own requests."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from programs import ROOT
from servers import RedisServer


class Site:
    def __init__(self, stack):
        self.stack = stack
        self.redis = stack.enter_context(RedisServer())

    def run(self, *arguments, timeout=60, **keywords):
        environment = {**os.environ, "REDIS_URL": self.redis.url, "REPLY_TIMEOUT": str(timeout)}
        process = subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **keywords)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)

    def worker(self, timeout=60):
        """On a port of its own, so that the test chooses which worker is asked."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            options = ["--app-dir", ROOT / "examples", "--fd", listener.fileno(), "--log-level", "warning"]
            self.run("-m", "uvicorn", "redis_replies:app", *options, timeout=timeout, pass_fds=[listener.fileno()])
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        client = self.stack.enter_context(httpx.Client(base_url=url, timeout=90, trust_env=False))
        return lambda seat, passenger: client.put(f"/seats/{seat}", params={"passenger": passenger})


@pytest.fixture
def site():
    with ExitStack() as stack:
        yield Site(stack)


def test_every_reply_reaches_the_worker_that_waits_for_it(site):
    site.run(ROOT / "examples" / "redis_replies.py")
    workers = [site.worker(), site.worker()]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda seat: workers[seat % 2](seat, f"p{seat}").json(), range(60)))
    assert [answer["booked"] for answer in answers] == [[seat, f"p{seat}"] for seat in range(60)]
    assert len({answer["worker"] for answer in answers}) == 2
    taken = workers[1](0, "another")
    assert taken.status_code == 409 and "that seat is taken" in taken.text


def test_a_missing_back_end_is_a_timeout_and_a_missing_redis_is_said(site):
    book = site.worker(timeout=0.1)
    assert book(1, "ann").status_code == 504
    site.redis.stop()
    assert book(1, "ann").status_code == 503
