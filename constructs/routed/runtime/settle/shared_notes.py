"""Carries the notes of an ordered source from one sandbox to the next, through a store that all of them can reach.

Notes are stored in pages. A page holds the notes of records that are delivered together, and only one invocation has
those records at a time. If the store cannot be reached, the sandbox goes by its own notes. Those never tell of more
failures than there were, nor of earlier ones, so a record then waits longer and is not dead-lettered early.
"""

import json
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from routed.runtime.logs import log
from routed.runtime.notes import Note
from routed.runtime.provider import Inbox

T = TypeVar("T")
_FORMAT_VERSION = 1
_SKIP_STORE_SECONDS = 60
"""After a call has timed out, the store is left alone for this long. Otherwise every invocation would wait for it."""


class SharedNotes:
    """The pages that one invocation has read."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._stored: dict[str, dict[str, Any]] = {}
        """What the store holds for each page, as far as this invocation knows."""
        self._lock = threading.Lock()

    def load(self, page: str) -> bool:
        """Copy a page's notes over the sandbox's own, unless that has been done. Return whether it could be read."""
        with self._lock:
            if page not in self._stored and (store := self._inbox.note_store):
                with suppress(ConnectionError):
                    self._stored[page] = _notes_in(self._call(store.read, page))
                    for note_id, fields in self._stored[page].items():
                        self._inbox.notes.replace(note_id, Note(**fields), self._inbox.now())
            return page in self._stored

    def start_page(self, page: str) -> None:
        """Allow saving a page without reading it, because no invocation can have written it yet."""
        self._stored.setdefault(page, {})

    def save(self, page: str, note_ids: Iterable[str]) -> None:
        """Make a page hold the sandbox's notes for these ids, and delete it if there are none.

        A page that could not be read is left alone. It may know of an earlier failure than this sandbox does.
        """
        with self._lock:
            store = self._inbox.note_store
            if store is None or page not in self._stored:
                return
            notes = {note_id: self._inbox.notes.get(note_id) for note_id in note_ids}
            wanted = {note_id: note._asdict() for note_id, note in notes.items() if note.tells_of_trouble}
            if wanted == self._stored[page]:
                return
            with suppress(ConnectionError):
                if wanted:
                    self._call(store.write, page, json.dumps({"version": _FORMAT_VERSION, "notes": wanted}))
                else:
                    self._call(store.delete, page)
                self._stored[page] = wanted

    def _call(self, method: Callable[..., T], *arguments: str) -> T:
        """Raise ConnectionError if the call fails for any reason."""
        notes = self._inbox.notes
        if self._inbox.now() < notes.skip_store_until:
            raise ConnectionError
        try:
            return method(*arguments)
        except Exception as error:
            if isinstance(error, TimeoutError):
                notes.skip_store_until = self._inbox.now() + _SKIP_STORE_SECONDS
            log.warning(
                "The notes on failed messages cannot be reached (%s), so they may wait longer.", type(error).__name__
            )
            raise ConnectionError from None


def _notes_in(text: str | None) -> dict[str, Any]:
    """A page that is missing or damaged holds no notes. Fields that a later version has added are left out."""
    try:
        notes = json.loads(text or "")["notes"]
        return {note_id: {name: note[name] for name in Note._fields if name in note} for note_id, note in notes.items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}
