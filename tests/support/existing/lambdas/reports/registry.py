from datetime import datetime

from pydantic import BaseModel, Field
from shared import Handler
from shared.registry import Registry


class Tick(BaseModel):
    version: str
    id: str
    detail_type: str = Field(alias="detail-type")
    source: str
    account: str
    time: datetime
    region: str
    resources: list[str]
    detail: dict


class TickHandler(Handler):
    def handle(self, event: Tick, context):
        self.note(context, f"report:{event.detail_type}:{event.region}")


event_registry = Registry()
event_registry.add("Report.Daily", TickHandler, Tick)
