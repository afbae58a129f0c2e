import os
import re
import signal
import subprocess
import sys
import time

import pytest
from servers import NatsServer, free_port

from taskreg.cli import demo, demo_fleet, main

# Acknowledges every write, and stores none.
FORGETFUL = "from taskreg.cli import demo_replica as r; r.Replica.store = lambda self, request: None; r.main()"


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(demo, "ACT_SECONDS", 0.1)
    monkeypatch.setattr(demo, "_TIMEOUT", 0.25)


def survivors(output):
    def is_alive(pid):
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
        return state and not state.startswith("Z")

    pids = re.findall(r"\d+", re.search("Processes:(.*)", output)[1])
    assert pids
    return [pid for pid in pids if is_alive(pid)]


def test_the_account_shows_each_fault_and_the_audit(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    for words in ("needs 3 of 5", "p50", "p99", "<- quorum", "refused (disk full)", "dead", "unreachable"):
        assert words in output
    assert re.search(r"All [\d,]+ acknowledged writes are on at least 3 of 5 nodes", output)
    assert survivors(output) == []


def test_it_runs_over_nats_with_another_number_of_nodes(capsys):
    with NatsServer("--auth", "hunter2") as server:
        assert main(["demo", "--nodes", "3", "--url", server.url.replace("//", "//hunter2@")]) == 0
    output = capsys.readouterr().out
    assert "at least 2 of 3" in output and server.url in output and "hunter2" not in output


def test_an_acknowledged_write_that_is_missing_fails_it(monkeypatch, capsys):
    monkeypatch.setattr(demo_fleet, "COMMAND", [sys.executable, "-c", FORGETFUL])
    assert main(["demo", "--nodes", "1"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_what_cannot_run_is_one_line_of_error(capsys):
    for arguments, words in [
        (["--nodes", "0"], "--nodes"),
        (["--url", "http://127.0.0.1"], "tcp://HOST:PORT"),
        (["--url", f"nats://127.0.0.1:{free_port()}"], "cannot connect"),
        (["--nodes", "1", "--url", "tcp://0.0.0.0:0"], "beyond loopback"),
    ]:
        assert main(["demo", *arguments]) == 1
        [line] = capsys.readouterr().err.splitlines()
        assert words in line


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_however_it_is_stopped_it_leaves_no_process(tmp_path, name, status):
    # A background job starts with SIGINT ignored.
    program = "import signal as s, taskreg.cli as c; s.signal(s.SIGINT, s.default_int_handler); exit(c.main())"
    with subprocess.Popen(
        [sys.executable, "-c", program, "demo", "--nodes", "3"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "TMPDIR": str(tmp_path)},
    ) as process:
        output = "".join(process.stdout.readline() for _ in range(4))
        process.send_signal(getattr(signal, name))
        assert (process.communicate(timeout=30)[1], process.returncode) == ("", status)
    deadline = time.monotonic() + 15
    while survivors(output):
        assert time.monotonic() < deadline
    assert name == "SIGKILL" or list(tmp_path.iterdir()) == []
