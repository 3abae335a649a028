"""The payloads of change feeds and buckets."""

from datetime import datetime
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict

Row = TypeVar("Row")


class RowChange(BaseModel, Generic[Row]):
    """One change to a table. An image that the change or the stream's view type lacks is None."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    keys: dict[str, Any]
    old: Row | None = None
    new: Row | None = None
    expired: bool = False
    """True when the table's time to live removed the row, rather than a user."""


class BlobEvent(BaseModel):
    """What S3 tells about an object. A removal has no size or ETag."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    bucket: str
    key: str
    size: int | None = None
    etag: str | None = None
    version_id: str | None = None
    sequencer: str | None = None
    time: datetime | None = None


def takes_both_images(model: Any) -> bool:
    """Whether a change feed's route gets the whole change rather than the newest image."""
    return model is None or (isinstance(model, type) and issubclass(model, RowChange))
