"""Compiles the hot modules with mypyc. Without a C compiler, the same modules install as they are."""

import os
import sys
from pathlib import Path

from setuptools import setup

MARK = "# Compiled by mypyc."


def extensions():
    # An editable install stays interpreted: a stale extension would hide edits.
    if os.environ.get("TASKREG_PURE") == "1" or "editable_wheel" in sys.argv:
        return []
    from mypyc.build import mypycify

    hot = [str(path) for path in sorted(Path("taskreg").rglob("*.py")) if path.read_text("utf-8").startswith(MARK)]
    # The build environment has no runtime dependencies, so only the hot modules are checked here.
    flags = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    modules = mypycify(flags + hot, group_name="taskreg.native", opt_level="2", debug_level="0")
    for module in modules:
        module.optional = True
    return modules


setup(ext_modules=extensions())
