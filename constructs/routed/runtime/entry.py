"""The handler that RoutedFunction points Lambda at."""

import json
import logging
import os
from importlib import import_module

from routed.registry.module import registries_of
from routed.runtime.dispatcher import Dispatcher
from routed.runtime.wiring import VARIABLE, Wiring

if not logging.root.handlers:  # Lambda installs one; emulators do not.
    _plain = logging.StreamHandler()
    _plain.setFormatter(
        logging.Formatter(
            "%(levelname)s [%(source)s %(key)s %(message_id)s] %(message)s",
            defaults=dict.fromkeys(("source", "key", "message_id"), "-"),
        )
    )
    logging.basicConfig(level=logging.INFO, handlers=[_plain])
    logging.getLogger("botocore").setLevel(logging.WARNING)

handler = Dispatcher(
    *registries_of(import_module("registry")),
    report_batch_item_failures=True,
    wiring=Wiring(**json.loads(os.environ[VARIABLE])),
)
