"""Runs whole programs, as a user would."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def output_of(*arguments, cwd=None):
    """The lines that Python prints with these arguments. It must exit 0, with nothing on stderr."""
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=90, cwd=cwd)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.splitlines()
