"""Runs drawn cases, and reports one that breaks a promise."""

import sys
from traceback import format_exc

from tests.simulation import world
from tests.simulation.cases import draw, shrink
from tests.simulation.promises import broken_promises


def broken_by(case):
    try:
        return broken_promises(case, world.run(case))
    except Exception:
        return {"the_function_answers": [format_exc()]}


def report_on(seed):
    """Return None if the seed's case keeps every promise. Otherwise shrink the case, and describe it."""
    case = draw(seed)
    broken = broken_by(case)
    if not broken:
        return None
    promise = next(iter(broken))
    case = shrink(case, lambda simpler: promise in broken_by(simpler))
    evidence = broken_by(case).get(promise, broken[promise])  # With threads, a case may not fail on every run.
    return (
        f"Seed {seed} breaks {promise}: {evidence[0]}\n{case!r}\n"
        "In the evidence, 21 stands for element 1 of message 2. Both count from 0.\n"
        f"To replay it, run: SIMULATION_SEED={seed} {sys.executable} -m pytest tests/simulation -k drawn\n"
        "To keep it, add the case to FOUND in tests/simulation/test_simulation.py."
    )
