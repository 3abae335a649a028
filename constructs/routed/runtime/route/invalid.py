"""Words a validation error without the values that caused it."""

from collections.abc import Container
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json


def explain(error: ValidationError, fields: Container[str] = (), title: str | None = None, depth: int = 0) -> str:
    """A validation error as field names and error codes.

    Pydantic's messages quote input, and its paths hold the input's dict keys, so a part of a path is shown only if
    it is an index or is known to be the name of a field.
    """
    problems = []
    for each in first_errors(error, depth):
        known = fields or _guess_fields(error.title, each["loc"], each["type"])
        path = ".".join(str(part) if _is_index(part) or part in known else "*" for part in each["loc"])
        problems.append(f"{path or 'the body'}: {each['type']}")
    more = f"; and {error.error_count() - 5} more" if error.error_count() > 5 else ""
    return f"invalid {title or error.title}: {'; '.join(problems)}{more}"


def first_errors(error: ValidationError, depth: int = 0, most: int = 5) -> list[Any]:
    """Only the first. As dicts, all of a great many would take more memory than the function has."""
    brief: dict[str, Any] = {"include_url": False, "include_context": False, "include_input": False}
    few = error.error_count() < 1000
    errors = error.errors(**brief) if few else from_json(error.json(**brief)[:20_000], allow_partial=True)[:-1]
    return [each | {"loc": tuple(each["loc"][depth:])} for each in errors[:most]]


def _is_index(part: object) -> bool:
    return isinstance(part, int) and part < 100_000


def _guess_fields(title: str, path: tuple[int | str, ...], code: str) -> set[int | str]:
    """The fields of the models named `title`, for an error that a handler's own validation raised."""
    models, names = [BaseModel], set(path[-1:] if code == "missing" else ())
    while models:
        model = models.pop()
        models += model.__subclasses__()
        if model.__name__ == title:
            names.update(model.model_fields)
    return names
