"""Reads exceptions, for those who must not log them as they are."""

import logging
import threading
import traceback
from collections.abc import Iterator

MASK = "***"
MAX_REASON = 900


def log_background_failure(error: BaseException) -> None:
    """Of a task or thread that outlived its message, so that its payload is not at hand: only literal text is shown."""
    chain = list(chain_of(error))
    texts = [text_of_error(each) if is_literal(each) else MASK for each in chain]
    logging.getLogger("routed").error("A background task failed: %s\n%s", type(error).__name__, trace_of(chain, texts))


def log_thread_failure(about: threading.ExceptHookArgs) -> None:
    if about.exc_value and not isinstance(about.exc_value, SystemExit):
        log_background_failure(about.exc_value)


def chain_of(error: BaseException) -> Iterator[BaseException]:
    """The exception, and those that a traceback would show with it."""
    pending = [error]
    seen: set[int] = set()
    while pending and len(seen) < 20:
        each = pending.pop()
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            earlier = each.__cause__ or (None if each.__suppress_context__ else each.__context__)
            pending += [earlier] if earlier else []
            pending += each.exceptions if isinstance(each, BaseExceptionGroup) else []


def text_of_error(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its text cannot be shown)"


def trace_of(chain: list[BaseException], texts: list[str]) -> str:
    return "\nwhich led to\n".join(
        "".join(traceback.format_tb(each.__traceback__)) + f"{type(each).__name__}: {text[:MAX_REASON]}"
        for each, text in reversed(list(zip(chain, texts, strict=True)))
    )


def is_literal(error: BaseException) -> bool:
    """Whether its text is written out in the function that raised it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    constants = [each for frame in frames[-1:] for each in frame.f_code.co_consts if isinstance(each, str)]
    return text_of_error(error) in (*constants, *map(repr, constants))
