import contextlib
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from durable.processes import Fleet
from jobs.helpers import NOON, PATIENCE, until

import taskreg
from taskreg import all_of
from taskreg.cli import main
from taskreg.jobs import JobFailed, JobState, current_job, open_store
from taskreg.prometheus import Collector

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


def test_show_ends_with_the_last_traceback(site, command):
    populate(site)
    lines = command("jobs", "show", NASTY, "--store", site.url)[0].splitlines()
    assert lines[-2:] == ["    raise OSError(NASTY)", f"OSError: {TAMED}"]
    assert "in fail" in json.loads(command("jobs", "show", NASTY, "--json", "--store", site.url)[0])["traceback"]


def test_handler_picks_the_jobs_to_list_and_the_failed_ones_to_retry(site, command, monkeypatch):
    store = populate(site)
    monkeypatch.setenv("TASKREG_STORE", site.url)
    assert [job["id"] for job in json.loads(command("jobs", "list", "--handler", "invoice", "--json")[0])] == [
        "nightly"
    ]
    assert command("jobs", "retry", "--handler", "invoice")[0] == "no job of that handler has failed\n"
    assert command("jobs", "retry", "--handler", "fail")[0] == f"retried {TAMED}\n"
    assert store.get(NASTY).state is JobState.QUEUED
    assert "either IDs or --handler" in command("jobs", "retry")[1]


def test_a_paused_schedule_is_run_by_hand_once_resumed_and_its_failure_is_listed(site, command, monkeypatch):
    monkeypatch.setenv("TASKREG_STORE", site.url)
    with site.scheduler() as jobs:
        jobs.handler("invoice")(lambda: 1 / 0)
        next_run = jobs.schedule_durable("yearly", "invoice", every=365 * 86400, delay=86400).stored().next_run
        assert (
            command("jobs", "pause", "yearly", "yearly")[0] == "paused yearly\npaused yearly: it was paused already\n"
        )
        assert "scheduled, paused" in command("jobs", "list")[0]
        assert command("jobs", "resume", "yearly")[0] == "resumed yearly\n"
        assert command("jobs", "run-now", "yearly")[0] == "triggered yearly\n"
        [failed] = until(lambda: json.loads(command("jobs", "list", "--state", "failed", "--json")[0]))
    assert failed["id"].startswith("yearly") and "ZeroDivisionError" in failed["last_error"]
    assert jobs.store.get("yearly").next_run == next_run


def test_an_operator_sees_who_is_silent_and_answers_for_them(site, command, monkeypatch):
    monkeypatch.setenv("TASKREG_STORE", site.url)
    monkeypatch.setenv("COLUMNS", "160")
    with site.scheduler() as jobs:
        jobs.handler("ship")(lambda: dict(current_job().responses))
        assert "no such job yet" in command("jobs", "respond", "order", "--sender", "payment", '{"charge": 1}')[0]
        job = jobs.schedule_durable("order", "ship", wait_for=all_of(["payment", "stock", NASTY]), wait_timeout=36000)
        for output in (command("jobs", "show", "order")[0], command("top")[0]):
            assert "yes: payment; silent: " in output and TAMED in output and "10 h" in output
        wait = json.loads(command("jobs", "show", "order", "--json")[0])["wait"]
        assert (wait["responses"], set(wait["silent"])) == ({"payment": {"charge": 1}}, {"stock", NASTY})
        assert "answered job 'order' already" in command("jobs", "respond", "order", "--sender", "payment")[1]
        assert "does not wait for 'stok'" in command("jobs", "respond", "order", "--sender", "stok")[1]
        assert "not JSON" in command("jobs", "respond", "order", "--sender", "stock", "yes")[1]
        assert "no: stock" in command("jobs", "respond", "order", "--refuse", "--sender", "stock")[0]
        until(lambda: job.state is JobState.FAILED)
        assert "payment" in command("jobs", "retry", "order")[0]
        for sender in ("stock", NASTY):
            command("jobs", "respond", "order", "--sender", sender)
        assert job.result(PATIENCE) == {"payment": {"charge": 1}, "stock": None, NASTY: None}


def test_top_shows_the_next_runs_however_many_jobs_wait_for_answers(sqlite, command):
    jobs = sqlite.scheduler()
    with jobs.batch():
        for number in range(100):
            jobs.schedule_durable(f"order-{number}", "ship", wait_for=all_of(["stock"]), wait_timeout=60)
        jobs.schedule_durable("nightly", "invoice", cron="@daily")
    output = command("top", "--store", sqlite.url)[0]
    assert "order-0" in output and "nightly" in output


def test_top_tells_an_idle_worker_from_none(site, command):
    with site.scheduler(3, owner="web-1"):
        until(lambda: "Workers: web-1 (3 idle)" in command("top", "--store", site.url)[0])
    assert "Workers: none" in command("top", "--store", site.url)[0]


def test_the_collector_gives_a_stores_backlog_once_however_many_schedulers_see_it(site):
    first, second = site.scheduler(), site.scheduler()

    def scrape():
        return {sample.name: sample.value for family in Collector(first, second).collect() for sample in family.samples}

    for number in range(3):
        first.schedule_durable(str(number), "nobody has this handler")
    assert "taskreg_jobs_backlog" not in scrape()
    with first, second:
        until(lambda: first.stats().backlog == second.stats().backlog == 3)
        assert scrape()["taskreg_jobs_backlog"] == 3 and scrape()["taskreg_jobs_oldest_due_seconds"] > 0


def test_backup_copies_a_sqlite_store_and_replaces_nothing(sqlite, postgres, command, tmp_path):
    store, copy = populate(sqlite), tmp_path / "copy.db"
    assert command("jobs", "backup", str(copy), "--store", sqlite.url)[0] == f"copied {sqlite.url} to {copy}\n"
    with contextlib.closing(open_store(f"sqlite:///{copy}", create=False)) as copied:
        assert [job.id for job in copied.jobs()] == [job.id for job in store.jobs()]
    assert "exists already" in command("jobs", "backup", str(sqlite.path), "--store", sqlite.url)[1]
    assert "no folder" in command("jobs", "backup", f"{tmp_path}/typo/copy.db", "--store", sqlite.url)[1]
    assert "pg_dump" in command("jobs", "backup", str(copy), "--store", postgres.url)[1]


def test_commands_that_only_read_leave_an_old_store_as_it_was(sqlite, command, tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("version-1.sqlite"), sqlite.path)
    monkeypatch.setenv("TASKREG_STORE", sqlite.url)
    before = sqlite.path.read_bytes()
    for job in json.loads(command("jobs", "list", "--json")[0]):
        assert job["handler"] in command("jobs", "show", job["id"])[0]
    assert "Workers" in command("top")[0] and "copied" in command("jobs", "backup", f"{tmp_path}/copy.db")[0]
    assert sqlite.path.read_bytes() == before


def test_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"taskreg {taskreg.__version__}\n"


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
