"""A real Redis on loopback, which keeps nothing on disk. A test that lacks the program is skipped."""

import shutil
import socket
import subprocess
from unittest import SkipTest

from servers import QUIET, free_port, wait_until_serving


class RedisServer:
    def __init__(self):
        if shutil.which("redis-server") is None:
            raise SkipTest("redis-server is not installed")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"

    def start(self):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(command, **QUIET)
        wait_until_serving(self.process, lambda: socket.create_connection(("127.0.0.1", self.port)), OSError)
        return self

    def stop(self, *exception):
        self.process.kill()
        self.process.wait()

    __enter__, __exit__ = start, stop
