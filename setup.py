"""Compiles the hot modules with mypyc. Without a C compiler, the same modules install as they are."""

import os
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, PlatformError

MARK = "# Compiled by mypyc."


def extensions():
    # Metadata and sdists need no compiler. An editable install gets none: a stale extension would hide edits.
    if os.environ.get("TASKREG_PURE") == "1" or not {"bdist_wheel", "build", "build_ext"} & set(sys.argv):
        return []
    from mypyc.build import mypycify

    hot = [str(path) for path in sorted(Path("taskreg").rglob("*.py")) if path.read_text("utf-8").startswith(MARK)]
    # The build environment has no runtime dependencies, so only the hot modules are checked here.
    flags = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    return mypycify(flags + hot, group_name="taskreg.native", opt_level="2", debug_level="0")


class AllOrNothing(build_ext):
    """The extensions are stubs that load one shared library, so a part of them would not import."""

    def run(self):
        try:
            super().run()
        except (CCompilerError, PlatformError) as error:
            self.warn(f"installing uncompiled: {error}")
            for output in self.get_outputs():
                Path(output).unlink(missing_ok=True)
            self.extensions = []


setup(ext_modules=extensions(), cmdclass={"build_ext": AllOrNothing})
