from pydantic import BaseModel
from shared import Handler


class Account(BaseModel):
    account_id: str


class Closer(Handler):
    def handle(self, event: Account, context):
        self.note(context, f"account:{event.account_id}")


class Sweeper(Handler):
    def handle(self, event, context):
        self.note(context, "sweep")


event_registry = {"Account.Closed": (Closer(), Account)}
scheduled_registry = {"Accounts.Sweep": Sweeper()}
