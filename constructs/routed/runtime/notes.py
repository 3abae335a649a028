"""What one sandbox remembers about messages that have not gone well.

Brokers count deliveries, if anything, and a process that dies says nothing. Notes fill both gaps as far as they can:
the next delivery may reach another sandbox, so no message's safety rests on them. They hold no payload values.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_MOST, _LIFETIME = 10_000, 2 * 3600


class Note(NamedTuple):
    spared: int = 0
    """Deliveries on which it did not fail."""
    failures: int = 0
    part: int = 0
    """Of an aggregate: the first part that is not done."""
    running: str | None = None
    """While it runs: what to say of it if the process ends."""
    alone: bool = True
    """Whether no other message runs beside it."""
    due: bool = True
    """Whether it was older than `retry_for` when it started."""
    shared: int = 0
    """Of a shard's record: the failures that it shared with those behind it."""


class Notes:
    """Of one source. A folder under /tmp outlasts the process, since Lambda keeps it when it restarts one."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._notes: dict[str, Note] = {}
        self._lasting: set[str] = set()
        self._until = 0.0
        with suppress(OSError, ValueError, TypeError):
            for file in folder.iterdir() if folder else ():
                self._notes[name := bytes.fromhex(file.name).decode()] = Note(*json.loads(file.read_bytes()))
                self._lasting.add(name)
                self._until = max(self._until, file.stat().st_mtime + _LIFETIME)

    def any(self, now: float) -> bool:
        """Notes of messages that ended elsewhere would stay for ever, so all go once none has changed for a while."""
        if self._notes and now > self._until:
            for name in list(self._notes):
                self.forget(name)
        return bool(self._notes)

    def get(self, name: str) -> Note:
        return self._notes.get(name) or Note()

    def update(self, name: str, now: float, *, lasting: bool = False, **changes: Any) -> None:
        self._notes[name] = note = self.get(name)._replace(**changes)
        self._until = now + _LIFETIME
        if lasting or name in self._lasting:
            self._lasting.add(name)
            with suppress(OSError):
                if self._folder:
                    self._folder.mkdir(parents=True, exist_ok=True)
                    (self._folder / name.encode().hex()).write_text(json.dumps(note))
        if len(self._notes) > _MOST:
            for oldest in list(self._notes)[: _MOST // 10]:
                self.forget(oldest)

    def forget(self, name: str) -> None:
        if self._notes.pop(name, None) and name in self._lasting:
            self._lasting.discard(name)
            with suppress(OSError):
                if self._folder:
                    (self._folder / name.encode().hex()).unlink()

    def lose_memory(self) -> None:
        """As when the process ends."""
        self._notes = {name: note for name, note in self._notes.items() if name in self._lasting}
