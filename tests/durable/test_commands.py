import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from durable.processes import Fleet
from jobs.helpers import NOON, PATIENCE, until

from taskreg.cli import main
from taskreg.jobs import JobFailed, JobState

NASTY = "[red]x\x1b[2J"
TAMED = "[red]x\\x1b[2J"


@pytest.fixture
def command(capsys):
    def command(*words):
        status = main(words)
        output, error = capsys.readouterr()
        assert (output + error).replace("\n", "").isprintable() and status == bool(error)
        return output, error

    return command


def populate(site):
    def fail():
        raise OSError(NASTY)

    with site.scheduler() as jobs:
        jobs.handler("fail")(fail)
        jobs.schedule_durable("nightly", "invoice", args=(42, b"\xff", NOON), cron="0 3 * * *", tz="Europe/Oslo")
        with pytest.raises(JobFailed):
            jobs.schedule_durable(NASTY, "fail").result(PATIENCE)
    return jobs.store


def test_list_and_show_give_text_as_text_or_json(site, command):
    populate(site)
    header, nightly, failed = command("jobs", "list", "--store", site.url)[0].splitlines()
    assert header.split()[:3] == ["ID", "HANDLER", "STATE"] and "0 3 * * * Europe/Oslo" in nightly
    assert failed.split()[:3] == [TAMED, "fail", "failed"] and failed.endswith(f"OSError: {TAMED}")
    [job] = json.loads(command("jobs", "--store", site.url, "--json", "list", "--state", "FAILED")[0])
    assert (job["id"], job["last_error"], job["receipt"]["state"]) == (NASTY, f"OSError: {TAMED}", "failed")
    shown = json.loads(command("jobs", "show", "nightly", "--json", "--store", site.url)[0])
    assert shown["args"] == [42, {"$bytes": "ff"}, {"$time": NOON.isoformat()}]
    assert f"last_error     OSError: {TAMED}" in command("jobs", "show", NASTY, "--store", site.url)[0]


def test_cancel_retry_and_remove_do_what_they_can_and_say_what_they_cannot(site, command, monkeypatch):
    store = populate(site)
    monkeypatch.setenv("TASKREG_STORE", site.url)
    output, error = command("jobs", "cancel", "nobody", NASTY, "nightly")
    assert output == "cancelled nightly\n" and "no job 'nobody'" in error and "ended already, as failed" in error
    assert json.loads(command("jobs", "retry", "nightly", "--json")[0]) == [{"id": "nightly", "retried": True}]
    assert "is scheduled" in command("jobs", "retry", "nightly")[1]
    assert command("jobs", "remove", NASTY) == (f"removed {TAMED}\n", "")
    assert [(job.id, job.state) for job in store.jobs()] == [("nightly", JobState.SCHEDULED)]


@pytest.mark.parametrize("words", [("jobs", "list"), ("jobs", "remove", "x"), ("top",)])
def test_a_mistyped_store_is_an_error_and_creates_nothing(tmp_path, command, monkeypatch, words):
    monkeypatch.delenv("TASKREG_STORE", raising=False)
    assert f"{tmp_path}/job.db is unavailable" in command(*words, "--store", f"sqlite:///{tmp_path}/job.db")[1]
    assert "sqlite:///relative.db" in command(*words, "--store", f"{tmp_path}/job.db")[1]
    assert "--store URL" in command(*words)[1]
    assert list(tmp_path.iterdir()) == []


def test_top_prints_one_view_without_a_terminal(site, command, monkeypatch):
    populate(site)
    monkeypatch.setenv("COLUMNS", "120")
    output, _ = command("top", "--store", site.url)
    assert "1 scheduled  1 failed" in output and "0 3 * * * Europe/Oslo" in output and f"OSError: {TAMED}" in output


def test_top_follows_the_store_in_a_terminal_and_restores_it(sqlite, tmp_path):
    store, screen = populate(sqlite), bytearray()
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "taskreg", "top", "--store", sqlite.url, "--interval", "0.05"]

    def shows(text):
        screen.extend(os.read(ours, 65536))
        return text in screen

    with subprocess.Popen(words, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as top:
        try:
            until(lambda: shows(b"1 scheduled"))
            store.cancel("nightly")
            until(lambda: shows(b"1 cancelled"))
            top.send_signal(signal.SIGINT)
            until(lambda: shows(b"\x1b[?1049l"))
            assert top.wait(PATIENCE) == 0 and NASTY.encode() not in screen
        finally:
            top.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize(("signals", "status", "state"), [(1, 0, JobState.SUCCEEDED), (2, 1, JobState.QUEUED)])
def test_sigterm_lets_a_job_finish_and_a_second_hands_it_back(sqlite, tmp_path, signals, status, state):
    fleet = Fleet(sqlite, tmp_path, lease=3600)
    job = sqlite.scheduler().schedule_durable("job", "linger")
    worker = fleet.start("--workers", "7", "--log-level", "DEBUG")
    until(fleet.runs)
    worker.terminate()
    until(lambda: "SIGTERM: shutting down" in fleet.log())
    fleet.release(worker) if signals == 1 else worker.terminate()
    assert (worker.wait(PATIENCE), job.state) == (status, state)
    assert "running 7 workers" in fleet.log() and "started attempt 1" in fleet.log()


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["app"], "not MODULE:SCHEDULER"),
        (["app.py:jobs"], "not MODULE:SCHEDULER"),
        (["no_such_package.app:jobs"], "no module no_such_package.app"),
        (["json:jobs"], "nothing named jobs"),
        (["json:dumps"], "a function, not a Scheduler"),
        (["json:dumps", "--workers", "0"], "--workers"),
    ],
)
def test_run_explains_what_it_cannot_run(command, monkeypatch, words, complaint):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert complaint in command("run", *words)[1]
