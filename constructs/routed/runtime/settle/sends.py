"""Sends parcels together, and tells the ledger which of these gates have passed."""

from collections.abc import Sequence

from routed.runtime.aws.sending import NOT_TRIED
from routed.runtime.aws.wiring import address_of
from routed.runtime.failures import Redactor, own_failure, shared_failures
from routed.runtime.grouping import grouped
from routed.runtime.invocation import Invocation, Lane
from routed.runtime.ledger import FAILED, STORED
from routed.runtime.logs import log
from routed.runtime.parcel import NotSent, Parcel


def send_all(lanes: Sequence[Lane]) -> None:
    """Only a lane's own thread may send its parcels, until the lane has ended."""
    invocation, parcels = lanes[0].invocation, list[Parcel]()
    for lane in lanes:
        taken, lane.parcels, lane.messages_waiting = lane.parcels, [], 0
        parcels += taken
    has_several_records = len({entry for parcel in parcels for entry in parcel.entries}) > 1
    for deliver in (_commit_and_send_rows, _send_messages):
        for parcel in parcels:
            if not any(parcel in entry.gates for entry in parcel.entries):  # Its records will run again.
                parcel.discard()
        errors = deliver(invocation, parcels)
        for parcel in parcels:
            if parcel in errors:
                is_shared = len(parcel.entries) > 1 or (errors[parcel].is_shared and has_several_records)
                _fail_records(invocation, parcel, errors[parcel], is_shared)
        parcels = [parcel for parcel in parcels if parcel not in errors]
    for parcel in parcels:
        invocation.ledger.pass_gate(parcel.entries, parcel)
    for lane in lanes:
        lane.last_sent_after = invocation.deadline.seconds_spent()


def _commit_and_send_rows(invocation: Invocation, parcels: list[Parcel]) -> dict[Parcel, NotSent]:
    outbox = invocation.publishers.outbox
    return outbox.deliver(invocation, parcels) if outbox else {}


def _send_messages(invocation: Invocation, parcels: list[Parcel]) -> dict[Parcel, NotSent]:
    """Send the messages with `when="success"` in the order in which they were published."""
    provider, errors = invocation.provider, dict[Parcel, NotSent]()
    waiting = [(published, parcel) for parcel in parcels for published in parcel.messages]
    waiting.sort(key=lambda pair: pair[0].serial)
    for alike in grouped(waiting, lambda pair: address_of(pair[0].value.destination)).values():
        assert provider is not None
        messages = [published.value for published, _ in alike]
        destination = messages[0].destination
        for (_, parcel), code in zip(alike, provider.send_each(destination, messages), strict=True):
            if code is not None and parcel not in errors:
                text = f"{destination.label} did not accept what the handler published: {code}."
                errors[parcel] = NotSent(text, is_shared=code in NOT_TRIED)
    return errors


def _fail_records(invocation: Invocation, parcel: Parcel, error: NotSent, is_shared: bool) -> None:
    invocation.ledger.release_claims(*parcel.entries)
    if all(entry.state in (FAILED, STORED) for entry in parcel.entries):
        log.error("What a failed message had published before its failure is not sent: %s", error)
    entries = [entry for entry in parcel.entries if entry.is_undecided]
    if not entries:
        return
    if is_shared:
        failures = shared_failures(invocation, {entry.record: parcel.key for entry in entries}, error, Redactor([]))
    else:
        failures = [own_failure(invocation, entries[0].record, parcel.key, error, Redactor([]))]
    for entry, failure in zip(entries, failures, strict=True):
        invocation.ledger.fail(entry, failure)
