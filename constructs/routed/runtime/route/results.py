"""What it means when a handler or a middleware returns something."""

from collections.abc import Iterator
from inspect import isasyncgen, isawaitable, isgenerator
from types import MethodType
from typing import Any

from pydantic import BaseModel

from routed.registry.delivery import Delivery

_PLAIN = {type(None), bool, int, float, str, bytes}
"""Types of which no value can be pending work or a failure. Models join it as they are met."""
_LAZY = (map, filter, zip, enumerate)


def finish(result: Any) -> Any:
    """The result, once it has run. Not for the event loop's thread, on which it would wait."""
    if type(result) in _PLAIN or (type(result) is dict and "batchItemFailures" not in result):
        return result
    if not any(map(_is_pending, _parts(result))):
        return _checked(result)
    from routed.runtime.route.loop import wait

    return wait(lambda: finish_async(result))


async def finish_async(result: Any) -> Any:
    while type(result) not in _PLAIN and _is_pending(result):
        result = await _awaitable(result)
    if type(result) in (list, tuple, set) and any(map(_is_pending, result)):
        result = [await finish_async(each) for each in result]
    return _checked(result)


def _parts(result: Any) -> Any:
    """Work is often returned as a list: of futures, or of what `gather` made of exceptions."""
    return result if type(result) in (list, tuple, set) else (result,)


def _is_pending(result: Any) -> bool:
    return type(result) not in _PLAIN and (isawaitable(result) or _is_future(result))


def _is_future(result: Any) -> bool:
    return any(each.__module__ == "concurrent.futures._base" for each in type(result).__mro__)


def _awaitable(result: Any) -> Any:
    from asyncio import wrap_future

    return wrap_future(result) if _is_future(result) else result


def _checked(result: Any) -> Any:
    """Nothing that plainly means a failure, or work not done, passes for success."""
    for each in () if type(result) in _PLAIN else _parts(result):
        if type(each) in _PLAIN:
            continue
        if isinstance(each, BaseException) or (isinstance(each, type) and issubclass(each, BaseException)):
            raise each
        if isinstance(each, dict) and each.get("batchItemFailures"):
            raise TypeError("the handler returned batchItemFailures, which only the dispatcher may. Raise instead")
        if isinstance(each, MethodType) and isinstance(each.__self__, Delivery):
            raise TypeError("middleware returned call_next without calling it, so the handler never ran")
        if isgenerator(each) or isasyncgen(each) or _is_lazy(each):
            raise TypeError("the handler returned a generator or a lazy iterator, whose work never ran")
        if isinstance(each, BaseModel) and len(_PLAIN) < 1000 and not isawaitable(each):
            _PLAIN.add(type(each))
    return result


def _is_lazy(result: Any) -> bool:
    """Not every iterator: a database cursor or a file is one too."""
    return isinstance(result, _LAZY) or (type(result).__module__ == "itertools" and isinstance(result, Iterator))
