"""Reads the Lambda events that people save in files, for `routed send` and for the harness's `send_event`."""

from codecs import BOM_UTF16_BE, BOM_UTF16_LE

from routed.registry.delivery import Reject, rejection
from routed.registry.layout import Layout
from routed.registry.source import Source
from routed.runtime.body.decoding import text_of
from routed.runtime.body.keys import key_in_body, showable
from routed.runtime.wire import SavedMessage, wire_class


def file_text(data: str | bytes) -> str:
    """Return the text of a file in UTF-8 or UTF-16, without its byte order mark. Raise Reject if it is not text."""
    if isinstance(data, str) or not data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        return text_of(data)
    try:
        return data.decode("utf-16")  # PowerShell's > writes this encoding.
    except UnicodeDecodeError:
        raise rejection("the file starts as UTF-16 does, but is damaged") from None


def messages_in(text: str, source: Source) -> list[SavedMessage]:
    """Return the messages in a whole Lambda event for this kind of source. Any other text has none.

    Raise Reject if the event is of the right kind, but one of its records cannot be read.
    """
    try:
        return wire_class(source).saved_messages(text)
    except Reject:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise rejection(f"a record is not in the form that Lambda gives it ({error!r})") from None


def key_beside_body(message: SavedMessage, layout: Layout) -> str | None:
    """Return the key that a message has in its attributes or in its envelope."""
    key = message.attributes.get(layout.attribute or "", message.key)
    return key if isinstance(key, str) else None


def own_key(message: SavedMessage, layout: Layout) -> str | None:
    """Return the key that a message has, wherever the source keeps it."""
    return key_beside_body(message, layout) or showable(key_in_body(message.body, layout.field))
