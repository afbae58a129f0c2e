"""Imports, forks and exits, each in an interpreter of its own."""

import os
import textwrap

import pytest
from programs import output_of


def output(program):
    # Python 3.12 warns of a fork in a process with threads, which is what one test is about.
    return output_of("-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(program))


def test_importing_starts_no_thread_and_loads_no_extra():
    assert output("""
        import sys, threading, taskreg
        taskreg.TaskRegistry()
        extras = "flatbuffers nats psycopg msgspec opentelemetry trio rich prometheus_client cronsim sqlite3 taskreg.jobs taskreg.cluster"
        print(threading.active_count(), [name for name in extras.split() if name in sys.modules])
    """) == ["1 []"]


def test_every_module_imports_without_posix_only_calls():
    assert output("""
        import asyncio, importlib, multiprocessing.context, os, pkgutil, select, signal, socket, sys, time
        # Other people's libraries choose by platform, so they are loaded before this one is disguised.
        import nats.aio.client, opentelemetry.propagate, prometheus_client, psycopg, rich.live
        for name in "fcntl grp pty pwd resource termios tty".split():
            sys.modules[name] = None
        for module, names in {
            os: "fork register_at_fork getuid geteuid getpgid killpg setsid pipe2 fchmod sched_getaffinity O_CLOEXEC",
            signal: "SIGKILL SIGSTOP SIGCONT SIGHUP SIGALRM SIGBUS SIGCHLD SIGPIPE SIGQUIT pthread_sigmask setitimer",
            select: "poll epoll",
            socket: "AF_UNIX SO_REUSEPORT",
            time: "clock_gettime clock_gettime_ns",
        }.items():
            for name in names.split():
                vars(module).pop(name, None)
        import taskreg
        found = [module.name for module in pkgutil.walk_packages(taskreg.__path__, "taskreg.")]
        loaded = [importlib.import_module(name) for name in found if not name.endswith(("__main__", "__mypyc"))]
        print(len(loaded) > 100, taskreg.TaskRegistry().collect("x", 0.001).result())
    """) == ["True []"]


def test_exit_closes_the_registry():
    assert output("""
        import taskreg
        taskreg.TaskRegistry().schedule_once("x", 1, on_completion=lambda error, _: print(error.name), timeout=3600)
    """) == ["SHUTDOWN"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_finds_the_registry_empty_and_usable():
    lines = output("""
        import asyncio, os, sys, threading, taskreg
        tasks = taskreg.TaskRegistry()
        inherited = tasks.schedule_once("x", 1, on_completion=lambda error, _: print("ended", error), timeout=3600)
        stop = threading.Event()

        def keep_the_lock_busy():
            while not stop.is_set():
                tasks.schedule_delayed(0, int).cancel()

        async def use():
            task = tasks.collect("y", 0.001)
            await task
            return task.id

        threading.Thread(target=keep_the_lock_busy).start()
        for _ in range(10):
            if os.fork() == 0:
                assert tasks.stats().pending == 0 and not tasks.process_response("x", None) and not inherited.cancel()
                assert tasks.collect("y", 0.001).result() == []
                print(asyncio.run(use()), flush=True)
                sys.exit()
            assert os.wait()[1] == 0
        stop.set()
        print(asyncio.run(use()))
        tasks.process_response("x", None)
    """)
    assert len(set(lines[:-1])) == 11 and lines[-1] == "ended None"
