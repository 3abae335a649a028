"""The pytest plugin. It imports the harness only when a test asks for one."""

import os
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from glob import glob
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from routed.offline import REGION
from routed.testing.finding import functions_in, is_function
from routed.testing.modules import Modules

if TYPE_CHECKING:
    from routed.testing.harness import Harness

_MODULES = pytest.StashKey[dict[Path, Modules | None]]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "routed(*entries, **options): the arguments of the harness fixture")


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """Collecting a test that ships inside a dependency would put Lambda's packages in the place of this computer's."""
    return True if collection_path.name == "cdk.out" else None


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, Any, Any]:
    """Those beside the given paths are imported before anything is collected, all with one import path.

    So where the paths are in several functions, theirs are left for the collection.
    """
    options, here = early_config.known_args_namespace, early_config.invocation_params.dir
    given, usual = options.file_or_dir, early_config.getini("testpaths") * (here == early_config.rootpath)
    names = given or [name for each in usual for name in glob(each, root_dir=here, recursive=True)] or ["."]  # noqa: PTH207
    paths = [(here / each.partition("::")[0]).resolve() for each in names]
    entries = [_function_above(early_config, each) for each in paths]
    if len(set(entries)) == 1:
        with _importing_from(early_config, paths[0]):
            return (yield)
    options.file_or_dir = [str(entry.parent) if entry else name for name, entry in zip(names, entries, strict=True)]
    try:
        return (yield)
    finally:
        options.file_or_dir = given


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    with _importing_from(collector.config, collector.path):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, Any]:
    modules = _modules(item.config, item.path)
    with modules.for_one_test() if modules else nullcontext():
        return (yield)


@pytest.fixture
def harness(request: pytest.FixtureRequest) -> "Harness":
    """A Harness for the function whose folder holds this test; elsewhere, for all of the project's.

    `@pytest.mark.routed(*entries, **options)` names other functions, from pytest's root, and passes options.
    """
    from routed.testing.harness import Harness

    root, marks = request.config.rootpath, list(request.node.iter_markers("routed"))
    options = {name: value for mark in reversed(marks) for name, value in mark.kwargs.items()}
    named = next((mark.args for mark in marks if mark.args), ())
    entries = [root / entry if isinstance(entry, str | Path) else entry for entry in named]
    above = _function_above(request.config, request.path)
    entries = entries or ([above] if above else functions_in(root))
    if not entries:
        pytest.fail('No function was found. Name one with @pytest.mark.routed("path/to/function").', pytrace=False)
    made = Harness(*entries, **options)
    if above:
        made._share_modules(above)
    return made


def _function_above(config: pytest.Config, path: Path) -> Path | None:
    return next(
        (each for each in (path, *path.parents) if each.is_relative_to(config.rootpath) and is_function(each)), None
    )


def _modules(config: pytest.Config, path: Path) -> Modules | None:
    """Those of the function whose folder holds the path."""
    known = config.stash.setdefault(_MODULES, {})
    if path not in known:
        entry = _function_above(config, path)
        known[path] = None if entry is None else known.get(entry) or known.setdefault(entry, Modules(entry, (), {}))
    return known[path]


def _importing_from(config: pytest.Config, path: Path) -> AbstractContextManager[None]:
    modules = _modules(config, path)
    return _with_a_region(modules) if modules else nullcontext()


@contextmanager
def _with_a_region(modules: Modules) -> Iterator[None]:
    """As in the harness, for a module that makes a client when it is imported."""
    with pytest.MonkeyPatch.context() as patch, modules.active():
        patch.setenv("AWS_DEFAULT_REGION", os.environ.get("AWS_DEFAULT_REGION", REGION))
        yield
