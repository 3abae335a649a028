"""`python -m bench [SECTION...]`."""

import os
import platform
import sys
from importlib import import_module
from importlib.metadata import version

SECTIONS = ("records", "http", "waiting", "aws_calls", "harness", "storm", "cold_start", "synth", "commands", "worker")

packages = ", ".join(f"{name} {version(name)}" for name in ("pydantic", "aws-lambda-powertools", "aws-cdk-lib"))
print(f"Python {platform.python_version()} on {os.cpu_count()} {platform.machine()} cores; {packages}")
for section in sys.argv[1:] or SECTIONS:
    if section not in SECTIONS:
        sys.exit(f"The sections are {', '.join(SECTIONS)}.")
    module = import_module(f"bench.{section}")
    print(f"\n{module.__doc__}", flush=True)
    module.run()
