import json

from routed.runtime.queue_wire import QueueMessage, QueueRouter, SqsWire


class ChimeRouter(QueueRouter):
    def read(self, record):
        key, _, text = record.body.partition(" ")
        return QueueMessage(self.source, record, json.dumps({"id": text}), key)


class ChimeWire(SqsWire):
    router_class = ChimeRouter
