from common import work

from routed import Event, EventRegistry, Queue, Stream, Topic

event_registry = EventRegistry()
for source in (Queue("relay"), Topic("news"), Stream("feed"), Event("hub", "Job", bus="internal")):
    event_registry.register("Job", work, source=source)
