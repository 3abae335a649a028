"""The pytest plugin. It imports the harness only when a test asks for one."""

from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from routed.testing.harness import Harness


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "routed(*entries, **options): the arguments of the harness fixture")


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """Collecting a test that ships inside a dependency would put Lambda's packages in the place of this computer's."""
    return True if collection_path.name == "cdk.out" else None


@pytest.fixture
def harness(request: pytest.FixtureRequest) -> "Harness":
    """A Harness for the function whose folder holds this test; elsewhere, for all of the project's.

    `@pytest.mark.routed(*entries, **options)` names other functions, from pytest's root, and passes options.
    """
    from routed.testing.finding import functions_in, is_function
    from routed.testing.harness import Harness

    root, marks = request.config.rootpath, list(request.node.iter_markers("routed"))
    options = {name: value for mark in reversed(marks) for name, value in mark.kwargs.items()}
    named = next((mark.args for mark in marks if mark.args), ())
    entries = [root / entry if isinstance(entry, str | Path) else entry for entry in named]
    above = [folder for folder in request.path.parents if folder.is_relative_to(root) and is_function(folder)]
    entries = entries or above[:1] or functions_in(root)
    if not entries:
        pytest.fail('No function was found. Name one with @pytest.mark.routed("path/to/function").', pytrace=False)
    return Harness(*entries, **options)
