"""Sends rows to their destinations. A handler's invocation and the sweep both do that through this class."""

from collections import Counter
from collections.abc import Sequence

from routed.outbox.rows import Row, message_in
from routed.runtime.aws.sending import HELD_BACK, OUT_OF_TIME
from routed.runtime.aws.wiring import address_of
from routed.runtime.grouping import grouped
from routed.runtime.invocation import Invocation
from routed.runtime.logs import log
from routed.runtime.provider import Outgoing

_PAGE_SECONDS = 15
"""The longest that one page of rows is sent for. Its rows are locked or leased meanwhile."""
_UNREADABLE = "UnreadableRow"


class Relay:
    def __init__(self, invocation: Invocation) -> None:
        assert invocation.provider is not None
        self._provider = invocation.provider
        self.destinations = {address_of(source): source for source in invocation.publishers.destinations.values()}
        self.sent_count = 0
        self.oldest_unsent: int | None = None
        """The earliest `due_at` of the rows that it could not send."""

    def send(self, rows: Sequence[Row]) -> list[Row]:
        """Return the rows that were accepted. The others stay in the outbox."""
        accepted = []
        for address, alike in grouped(sorted(rows, key=lambda row: row.place), lambda row: row.destination).items():
            codes = self._codes(address, alike)
            accepted += [row for row in alike if codes[row.id] is None]
            if unsent := [row for row in alike if codes[row.id] is not None]:
                self.oldest_unsent = min(unsent[0].due_at, self.oldest_unsent or unsent[0].due_at)
                self._log(address, unsent, codes)
        self.sent_count += len(accepted)
        return accepted

    def _codes(self, address: str, rows: list[Row]) -> dict[str, str | None]:
        """Send the rows of one destination, and return why each was not accepted."""
        destination, codes = self.destinations[address], dict[str, str | None]()
        messages: list[Outgoing] = []
        held_groups = set()
        for row in rows:
            if row.ordered_group is not None and row.ordered_group in held_groups:
                codes[row.id] = HELD_BACK
            elif message := message_in(row, destination):
                messages.append(message)
            else:
                codes[row.id] = _UNREADABLE
                held_groups.add(row.ordered_group)
        answers = self._provider.send_each(destination, messages, _PAGE_SECONDS)
        return codes | {message.id: code for message, code in zip(messages, answers, strict=True)}

    def _log(self, address: str, unsent: list[Row], codes: dict[str, str | None]) -> None:
        counts = Counter(codes[row.id] for row in unsent)
        if counts.keys() != {OUT_OF_TIME}:
            log.warning(
                "%d rows for %s stay in the outbox, for the sweep: %s. The first is %s.",
                len(unsent),
                self.destinations[address].label,
                ", ".join(f"{count} {code}" for code, count in counts.most_common(3)),
                unsent[0].id,
            )
