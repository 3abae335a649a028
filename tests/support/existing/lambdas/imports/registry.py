from pydantic import BaseModel, ConfigDict
from shared import Handler
from shared.registry import Registry


class Row(BaseModel):
    model_config = ConfigDict(extra="forbid")
    sku: str


class RowHandler(Handler):
    def handle(self, event: Row, context):
        self.note(context, f"row:{event.sku}")


event_registry = Registry()
event_registry.add("Row.Imported", RowHandler, Row)
