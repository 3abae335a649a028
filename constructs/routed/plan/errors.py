"""The error that stops a synth, and how it reaches the terminal."""

import sys
from collections.abc import Iterable
from types import TracebackType

from routed.registry.errors import RegistryError

_reported: list[str] = []


class SynthError(RegistryError):
    """One or more mistakes, each with its place and its fix."""

    def __init__(self, *problems: str) -> None:
        self.problems = list(problems)
        super().__init__("\n\n".join(problems))
        show_plainly(problems)


def show_plainly(problems: Iterable[str]) -> None:
    """If the program ends on an exception that carries these problems, print them without a traceback.

    The frames would be jsii's and ours, and each problem names the line that matters.
    """
    if not _reported:
        previous = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            text = str(error)
            carried = error.problems if isinstance(error, SynthError) else [each for each in _reported if each in text]
            # CDK lists each failed validation as "  [path] message"; keep the traceback if any is not ours.
            if carried and (isinstance(error, SynthError) or text.count("\n  [") <= len(carried)):
                print("", *dict.fromkeys(carried), sep="\n\n", end="\n\n", file=sys.stderr)
            else:
                previous(kind, error, trace)

        sys.excepthook = hook
    _reported.extend(problems)
