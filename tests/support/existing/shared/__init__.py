"""What a team might have written before it had heard of this package. Nothing in it or in lambdas/ imports routed."""

import os
from abc import ABC, abstractmethod
from pathlib import Path


class Handler(ABC):
    @abstractmethod
    def handle(self, event, context): ...

    def note(self, context, what):
        with Path(os.environ["JOURNAL"]).open("a") as journal:
            journal.write(f"{os.environ['STAGE']} {what} {context.function_version}\n")
