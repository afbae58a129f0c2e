"""Runs whole programs, as a user would."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "659c614"


def output_of(*arguments, cwd=None):
    """The lines that Python prints with these arguments. It must exit 0, with nothing on stderr."""
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=90, cwd=cwd)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.splitlines()


def released(folder, *paths):
    """`folder`, filled with those paths as release 0.1 had them."""
    archive = shutil.which("git") and subprocess.run(
        ["git", "-C", ROOT, "archive", RELEASE, *paths], capture_output=True
    )
    if not archive or archive.returncode:
        pytest.skip(f"needs the git history, for commit {RELEASE}")
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
