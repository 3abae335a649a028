"""Keeps each function's modules and environment apart in one process, as separate Lambdas would."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType


class Modules:
    """A module that the test imported from the same file is shared with it. Any other is this function's alone."""

    def __init__(self, entry: Path | None, include: Sequence[Path], environment: Mapping[str, str]) -> None:
        self.entry = entry
        self._added: list[str] = []
        """To the import path, while it was active."""
        self.own: dict[str, ModuleType] = {}
        self._environment = environment
        self._first = [*map(str, [entry, *(path.parent for path in include)])] if entry else []
        self._last = [str(entry.parent)] if entry else []
        self._claimed = {path.stem: path for path in (*include, *entry.iterdir()) if _importable(path)} if entry else {}
        self._claimed.pop("tests", None)
        beside = {path.stem: path for path in entry.parent.iterdir() if _importable(path)} if entry else {}
        self._places = beside | self._claimed

    @contextmanager
    def active(self) -> Iterator[None]:
        variables = {name: os.environ.get(name) for name in self._environment}
        os.environ.update(self._environment)
        path, before = sys.path[:], self._loaded()
        claimed = [name for name in before if name.partition(".")[0] in self._claimed]
        for name in [name for name in claimed if not self._is_own(name, before[name])]:
            del sys.modules[name]
        sys.modules.update(self.own)
        sys.path[:] = given = [*self._added, *self._first, *path, *self._last]
        try:
            yield
        finally:
            # All are judged before any is removed: a namespace package asks its parent for its path.
            own = [name for name, module in self._loaded().items() if self._is_own(name, module)]
            self.own |= {name: sys.modules.pop(name) for name in own}
            sys.modules.update(before)
            self._added += [each for each in sys.path if each not in given]
            sys.path[:] = path
            for name, value in variables.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value

    @contextmanager
    def for_one_test(self) -> Iterator[None]:
        """What its file imported stays. What it imports itself, or through the harness, is new in each test."""
        kept = dict(self.own)
        try:
            with self.active():
                yield
        finally:
            self.own = kept

    def _loaded(self) -> dict[str, ModuleType]:
        everything = list(sys.modules.items()) if self._places else []
        return {name: module for name, module in everything if name.partition(".")[0] in self._places}

    def _is_own(self, name: str, module: ModuleType) -> bool:
        if self.own.get(name) is module:
            return True
        file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
        return Path(file).resolve().is_relative_to(self._places[name.partition(".")[0]].resolve())


def _importable(path: Path) -> bool:
    is_package = path.is_dir() and (path.stem not in sys.stdlib_module_names or (path / "__init__.py").exists())
    return path.stem.isidentifier() and (path.suffix == ".py" or is_package)
