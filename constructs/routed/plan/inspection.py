"""Imports the `registry.py` of the current folder, and says what it finds."""

import ast
import traceback
import warnings
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from routed.registry.errors import collecting
from routed.sources.defaults import registries_of


def locate(name: str, key: object) -> str:
    """The line of a key in the plain dict called `name`."""
    start, lines = _lines(name)
    return f"registry.py:{lines.get(key, start)}"


@cache
def _lines(name: str) -> tuple[int, dict[object, int]]:
    """Where `name` is assigned, and where each of its literal keys first stands."""
    start = 1
    keys: list[ast.expr | None] = []
    for node in ast.walk(ast.parse(Path("registry.py").read_bytes())):
        if isinstance(node, ast.Assign | ast.AnnAssign) and ast.unparse(node).startswith(name):
            start, keys = node.lineno, node.value.keys if isinstance(node.value, ast.Dict) else []
    return start, {each.value: each.lineno for each in reversed(keys) if isinstance(each, ast.Constant)}


def read(samples: list[dict[str, Any]] | None) -> dict[str, Any]:
    with collecting() as problems, warnings.catch_warnings(record=True) as warned:
        try:
            registries = registries_of(import_module("registry"), locate)
        except BaseException as error:
            causes = {"missing": isinstance(error, ModuleNotFoundError), "called_aws": _called_aws(error)}
            return {"problems": problems, "crash": crash(error), **causes}
        if samples is not None:
            return {
                "samples": [import_module("routed.plan.samples").sample_problem(registries, **each) for each in samples]
            }
        manifest = import_module("routed.plan.describe").describe(registries)  # Which samples need not wait for.
    manifest.problems[:0] = problems
    manifest.warnings.extend(str(each.message) for each in warned if " but registered with " in str(each.message))
    return {"manifest": manifest.dump()}


def _called_aws(error: BaseException | None) -> bool:
    """Libraries wrap botocore's error in their own."""
    return error is not None and (type(error).__name__ == "NoCredentialsError" or _called_aws(error.__context__))


def crash(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame for frame in report.stack if frame.filename != __file__ and "importlib" not in frame.filename
    ]
    return "".join(report.format())
