"""Worker processes, started as an operator would."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path


class Fleet:
    def __init__(self, site, folder, lease=0.5, program="worker", **environment):
        self._site = site
        self._folder = folder
        self._program = program
        self._environment = os.environ | {"TASKREG_STORE": site.url, "LEASE": str(lease)} | environment
        shutil.copy(Path(__file__).with_name(f"{program}.py"), folder)
        (folder / "runs").touch()

    def start(self, *options, **environment):
        command = [sys.executable, "-m", "taskreg", "run", f"{self._program}:jobs", *options]
        with open(self._folder / "log", "a") as log:
            process = subprocess.Popen(command, cwd=self._folder, env=self._environment | environment, stderr=log)
        self._site.callback(process.wait)
        self._site.callback(process.kill)
        return process

    def runs(self):
        """Each is a job's ID, epoch, process and scheduled time."""
        return [json.loads(line) for line in (self._folder / "runs").read_text().split("\n")[:-1]]

    def log(self):
        return (self._folder / "log").read_text()

    def release(self, process):
        (self._folder / f"release-{process.pid}").touch()
