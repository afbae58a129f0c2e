"""Which stores are opened, and which are refused and left alone."""

import shutil
import stat
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
from durable.fixture_jobs import ARGUMENTS, DEFINITIONS, ORDER, STATES
from durable.owners import Owner
from jobs.helpers import NOON, PATIENCE

from taskreg.jobs import JobState, Scheduler, StoreCorrupt, StoreTooNew, StoreUnavailable, current_job, open_store

VERSION_1 = Path(__file__).with_name("version-1.sqlite")


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_version_opens_whole_and_its_jobs_run(sqlite, version):
    shutil.copy(VERSION_1.with_name(f"version-{version}.sqlite"), sqlite.path)
    sqlite.freeze(NOON + timedelta(hours=14))
    jobs, runs = sqlite.scheduler(resources={"db": 1}), {}
    stored = {job.id: job for job in jobs.store.jobs()}
    assert {name: stored[name].state for name in DEFINITIONS} == STATES
    assert (stored["failed"].last_error, stored["running"].owner) == ("OSError: disk full", "old")
    # Declaring them again would be a conflict if any part read back otherwise.
    handles = {name: jobs.schedule_durable(name, "work", **keywords) for name, keywords in DEFINITIONS.items()}
    assert handles["succeeded"].result(0) == {"rows": 3}

    jobs.handler("work")(lambda *args, **kwargs: runs.update({current_job().id: (list(args), kwargs, current_job())}))
    with jobs:
        handles["waiting"].result(PATIENCE)
        handles["retrying"].result(PATIENCE)
    assert runs.keys() == {"retrying", "running", "queued", "waiting", "nightly"}
    assert runs["queued"][:2] == (ARGUMENTS, {"key": 1.5})
    assert runs["nightly"][2].scheduled_for == NOON + timedelta(hours=13)
    assert min(run.fencing_epoch for _, _, run in runs.values()) > max(job.epoch for job in stored.values())


def test_a_version_2_file_keeps_its_answers_follow_ups_and_remembered_ids(sqlite):
    shutil.copy(VERSION_1.with_name("version-2.sqlite"), sqlite.path)
    sqlite.freeze(NOON)
    owner = Owner(sqlite, "new")
    owner.jobs.process_response("answered", sender="stock")
    for name in ("answered", "early", "refused"):
        owner.declare(name, "ship", **ORDER)
    owner.declare("pruned")
    [undo] = owner.work()
    assert undo.briefing[:2] == ({}, {"stock": "none left"}) and undo.briefing.failure.job_id == "refused"
    assert owner.store.get("answered").state is JobState.QUEUED
    assert owner.store.get("early").wait.responses == {"payment": "ch_2"}


def test_a_newer_store_is_refused_by_name_even_on_an_open_connection(site):
    jobs = site.scheduler()
    jobs.schedule_durable("first", "work")
    site.sql("UPDATE taskreg_meta SET version = 3")
    for attempt in (lambda: jobs.schedule_durable("second", "work"), site.scheduler().__enter__):
        with pytest.raises(StoreTooNew, match="format version 3") as caught:
            attempt()
        assert jobs.store.name in str(caught.value)
    assert site.sql("SELECT id, state FROM taskreg_jobs") == [("first", JobState.QUEUED)]


def test_a_store_that_lacks_a_table_is_refused(site):
    site.store().open()
    site.sql("DROP TABLE taskreg_answers")
    with pytest.raises(StoreCorrupt, match="lacks taskreg_answers"):
        site.store().open()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"name,amount\n" * 100,
        lambda data: data[:6000],
        lambda data: data[:8192] + b"\xff" * 4096 + data[12288:],
    ],
    ids=["text", "truncated", "overwritten"],
)
def test_a_damaged_file_is_refused_by_name_and_left_untouched(sqlite, damage):
    sqlite.path.write_bytes(data := damage(VERSION_1.read_bytes()))
    with pytest.raises(StoreCorrupt, match=str(sqlite.path)):
        sqlite.scheduler().__enter__()
    assert sqlite.path.read_bytes() == data


def test_a_new_file_is_private_in_wal_mode_and_fully_synced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Scheduler(store=" SQLite:///odd name#%.db") as jobs:
        jobs.schedule_durable("job", "work")
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
        assert modes == {f"odd name#%.db{suffix}": 0o600 for suffix in ("", "-wal", "-shm")}
    jobs.store.open()
    assert jobs.store.database.write(lambda connection: connection.read("PRAGMA synchronous")) == [(2,)]
    jobs.store.close()


def test_a_store_that_must_exist_is_not_created(site):
    for _ in range(2):
        with pytest.raises(StoreUnavailable):
            site.store(create=False).jobs()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://tester:hunter2@127.0.0.1:{port}/postgres",
        "postgresql://tester@127.0.0.1:{port}/postgres?password=hunter2",
        "postgresql://tester:hunter2%zz@127.0.0.1:{port}/postgres",
        "postgresql://tester:hunter2@127.0.0.1:{port}/postgres?nonsense=1",
        "mysql://tester:hunter2@127.0.0.1:{port}/postgres",
    ],
)
def test_a_password_never_shows(postgres_server, url):
    shown = ""
    with pytest.raises((ValueError, StoreUnavailable)) as caught:
        store = open_store(url.format(port=postgres_server.port))
        shown = repr(store)
        store.open()
    assert "hunter2" not in shown + "".join(traceback.format_exception(caught.value))
