from events.click import count_click
from events.nightly_report import write_report
from events.order_accepted import add_revenue
from routed import EventRegistry, Schedule, Stream, Topic
from routed.outbox import DynamoOutbox
from shop.store import Store

event_registry = EventRegistry()
event_registry.outbox(DynamoOutbox())
event_registry.provide(Store, Store)

event_registry.register(None, count_click, source=Stream("clicks"))
event_registry.register("Order.Accepted", add_revenue, source=Topic("sales"), idempotent=True)
event_registry.register("Report.Nightly", write_report, source=Schedule("cron(0 2 * * ? *)", timezone="Europe/London"))
