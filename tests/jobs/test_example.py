import subprocess
import sys

from programs import ROOT


def test_the_urgent_sync_overtakes_the_chain():
    done = subprocess.run([sys.executable, ROOT / "examples/backup_chain.py"], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["snapshot of orders", "urgent sync", "backup, at attempt 2", "archive"]
    first, second, *_ = done.stderr.splitlines()
    assert (done.returncode, first) == (0, "job 2 (back_up) retrying: ConnectionError: the bucket is not answering")
    assert second.startswith("Traceback") and done.stderr.count("Traceback") == 1
