"""Times whole processes."""

import resource
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class Run(NamedTuple):
    cpu: float
    wall: float
    output: str


def timed(command: list[str], cwd: Path, environment: Mapping[str, str]) -> Run:
    def cpu() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before, started = cpu(), time.perf_counter()
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return Run(cpu() - before, time.perf_counter() - started, result.stdout + result.stderr)
