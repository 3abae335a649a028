"""The handler that RoutedFunction points Lambda at."""

import json
import logging
import os
from importlib import import_module

from routed.registry.module import registries_of
from routed.runtime.dispatcher import Dispatcher
from routed.runtime.wiring import VARIABLE, Wiring


class _Readable(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        context = filter(None, (getattr(record, name, None) for name in ("source", "key", "message_id")))
        return f"{record.levelname} [{' '.join(map(str, context))}] {record.message}"


if not logging.root.handlers:  # Lambda installs one; emulators do not.
    _plain = logging.StreamHandler()
    _plain.setFormatter(_Readable())
    logging.basicConfig(level=logging.INFO, handlers=[_plain])
    logging.getLogger("botocore").setLevel(logging.WARNING)

handler = Dispatcher(
    *registries_of(import_module("registry")),
    report_batch_item_failures=True,
    wiring=Wiring(**json.loads(os.environ[VARIABLE])),
)
