import logging
from datetime import datetime

from pydantic import BaseModel

from shop.store import Store

log = logging.getLogger(__name__)


class Tick(BaseModel):
    time: datetime


def write_report(tick: Tick, store: Store) -> None:
    revenue = (store.get("totals") or {}).get("revenue", 0)
    store.put(f"report#{tick.time:%Y-%m-%d}", {"revenue": revenue})
    log.info("Revenue so far: %s", revenue)
