"""Real servers on loopback, for the tests and the benchmarks. A test that lacks the program is skipped."""

import contextlib
import glob
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import SkipTest

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_serving(process, connect, refusal):
    deadline = time.monotonic() + 60
    while True:
        with contextlib.suppress(refusal), connect():
            return
        assert process.poll() is None and time.monotonic() < deadline, f"{process.args[0]} did not start"
        time.sleep(0.005)


class NatsServer:
    def __init__(self, *options):
        if shutil.which("nats-server") is None:
            raise SkipTest("nats-server is not installed")
        self.options = options
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"

    def start(self):
        command = ["nats-server", "-a", "127.0.0.1", "-p", str(self.port), *map(str, self.options)]
        self.process = subprocess.Popen(command, **QUIET)
        wait_until_serving(self.process, lambda: socket.create_connection(("127.0.0.1", self.port)), OSError)
        return self

    def stop(self, *exception):
        self.process.kill()
        self.process.wait()

    __enter__, __exit__ = start, stop


class PostgresServer:
    """A new cluster with default settings, in a folder that goes with it."""

    PASSWORD = "sesame"

    def __init__(self):
        # Debian keeps the server's programs off the path.
        path = os.pathsep.join([os.environ["PATH"], *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)])
        initdb = shutil.which("initdb", path=path)
        if initdb is None:
            raise SkipTest("PostgreSQL's server (initdb) is not installed")
        self._programs = Path(initdb).resolve().parent
        # The server refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        self._numbers = itertools.count()
        self.port = free_port()

    def url(self, database="postgres"):
        return f"postgresql://tester:{self.PASSWORD}@127.0.0.1:{self.port}/{database}"

    def connect(self):
        import psycopg

        return psycopg.connect(self.url(), autocommit=True)

    def new_database(self, encoding="UTF8"):
        name = f"jobs{next(self._numbers)}"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
        return self.url(name)

    def start(self):
        import psycopg

        command = [self._programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.process = subprocess.Popen(command, cwd=self._folder, user=self._user, **QUIET)
        wait_until_serving(self.process, self.connect, psycopg.OperationalError)

    def crash(self):
        """Stop with no checkpoint, so that the next start recovers from the log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def __enter__(self):
        self._folder = tempfile.mkdtemp(prefix="taskreg-postgres-")
        Path(self._folder, "password").write_text(self.PASSWORD)
        for path in (self._folder, f"{self._folder}/password") if self._user else ():
            shutil.chown(path, self._user)
        options = ["-D", "data", "-U", "tester", "--pwfile=password", "-A", "md5", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run([self._programs / "initdb", *options], cwd=self._folder, user=self._user, check=True, **QUIET)
        self.start()
        return self

    def __exit__(self, *exception):
        self.crash()
        shutil.rmtree(self._folder)
