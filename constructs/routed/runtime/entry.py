"""The handler that RoutedFunction points Lambda at."""

import gc
import json
import logging
import os
from collections.abc import Callable
from importlib import import_module
from typing import Any


class _Readable(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        context = filter(None, (getattr(record, name, None) for name in ("source", "key", "message_id")))
        return f"{record.levelname} [{' '.join(map(str, context))}] {record.message}"


def _start() -> Callable[[Any, Any], Any]:
    if not logging.root.handlers:  # Lambda installs one; emulators do not.
        logging.basicConfig(level=logging.INFO)
        logging.root.handlers[0].setFormatter(_Readable())
        logging.getLogger("botocore").setLevel(logging.WARNING)

    # What these imports make lives as long as the process, so looking for garbage in it only slows the cold start.
    gc.disable()
    from routed.registry.module import registries_of
    from routed.runtime.dispatcher import Dispatcher
    from routed.runtime.wiring import VARIABLE, Wiring

    gc.freeze()
    gc.enable()
    wiring = Wiring(**json.loads(os.environ[VARIABLE]))
    return Dispatcher(*registries_of(import_module("registry")), report_batch_item_failures=True, wiring=wiring)


handler = _start()
