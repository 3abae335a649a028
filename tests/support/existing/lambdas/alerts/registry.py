from pydantic import BaseModel
from shared import Handler
from shared.registry import Registry


class Alert(BaseModel):
    event_type: str
    host: str


class AlertHandler(Handler):
    def handle(self, event: Alert, context):
        self.note(context, f"alert:{event.event_type}:{event.host}")


event_registry = Registry()
event_registry.add("Alert.Raised", AlertHandler, Alert)
