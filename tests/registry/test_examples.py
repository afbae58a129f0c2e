import re

from programs import ROOT, output_of


def example(name):
    return output_of(ROOT / "examples" / f"{name}.py")


def test_udp_writes_survive_two_deaths_and_explain_the_third():
    lines = example("udp_quorum")
    assert lines[3] == "50 writes, each acknowledged by three of a, b, c"
    assert re.match(r"a write timed out: 2 of 3 after .*: [ab] ok, [ab] ok, c, d and e silent", lines[5])
    assert int(lines[6].split()[0]) > 0


def test_delayed_retries():
    assert example("delayed_retries") == ["attempt failed: refused", "attempt failed: reset", "price: 42"]


def test_watchdog():
    assert example("watchdog") == ["handled ping", "still handling rebuild after 0.1 s", "handled rebuild"]


def test_threaded_json():
    stored, failed = example("threaded_json")
    assert stored == "write-1 is on ['a', 'b']"
    assert failed.startswith("write-2 failed: 1 of 2") and "b refused (disk full)" in failed


def test_manual_driver():
    assert example("manual_driver") == ["first", "TIMED_OUT 0", "nothing is pending"]
