"""Reads a model's core schema, and builds validators and serializers from changed copies of it."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

Node = Mapping[str, Any]
SEQUENCES = {"list", "tuple", "named-tuple", "set", "frozenset", "deque", "generator"}
_OBJECTS = {"model", "typed-dict", "dataclass", "dict"}
_NOT_SCHEMAS = {"metadata", "serialization", "default", "expected"}
"""Entries of a schema that hold other data, which may look like a schema."""
T = TypeVar("T")
Change = Callable[[dict[str, Any]], Any]
_KEPT_AS_IT_IS = {"metadata", "default", "expected", "members", "config", "function", "keys_schema"}
_COMPLETE = "__pydantic_complete__"


class _TopObject(NamedTuple):
    """A model that gets the whole body, or each element of a body that is an array."""

    fields: dict[str, Node]
    """Its fields, under their names and under every name in their aliases."""
    extra: str | None
    """What it does with unknown fields: "ignore", "allow" or "forbid"."""


class Traits:
    def __init__(self, schema: Node) -> None:
        self._nodes = nodes = list(schemas_in(schema))
        unions = [self._inner(node) for node in nodes if node["type"] == "union"]
        self.names = {name for node in nodes for name in _field_names(node)}
        """The names and aliases of all fields, at any depth."""
        self.has_decimal = any(node["type"] == "decimal" for node in nodes)
        self.has_int_union = any(choice["type"] == "int" for union in unions for choice in union)
        most_fields = max([1, *(len(node.get("fields", ())) for node in nodes)])
        most_choices = max([1, *map(len, unions)])
        self.errors_per_object = most_fields * most_choices
        """The most validation errors that one JSON object can cause."""
        self.takes_array = self._is_sequence(schema)
        self.is_structured = any(node["type"] in _OBJECTS or _is_nested_list(node) for node in nodes)
        """Whether it is more than a plain value or a list of plain values."""

        tops = list(self._tops(schema))
        self._top_objects = [top for top in tops if top is not None]
        self._takes_only_objects = None not in tops
        models = list(self._tops(schema, through_code=True))
        self.top_names = {name for top in models if top for name in top.fields} if None not in models else None
        """The fields of the models that get the body. It is None if a body can go to something else, such as a dict."""
        self.has_code = any(node["type"].startswith("function-") or node.get("post_init") for node in nodes)
        self.has_own_init_around_many = any(node.get("custom_init") and _holds_many(node["schema"]) for node in nodes)
        """Whether a model with an `__init__` holds a collection, which only the class's own schema validates."""

    @property
    def top_fields(self) -> dict[str, Node]:
        """The fields of the models that get the body, under each of their names."""
        return {
            name: field
            for top in self._tops(self._nodes[0], through_code=True)
            if top
            for name, field in top.fields.items()
        }

    def alternatives(self, node: Node) -> Iterator[Node]:
        """Yield a part of the schema, and all the parts to which it hands the same value."""
        yield node
        if node["type"] not in _OBJECTS:
            for inner in self._inner(node):
                yield from self.alternatives(inner)

    def refuses_field(self, name: str) -> bool:
        """Return whether a top model forbids this field, and nothing else that gets the body could want it."""
        extras = [top.extra for top in self._top_objects]
        is_declared = any(name in top.fields for top in self._top_objects)
        return "forbid" in extras and "allow" not in extras and self._takes_only_objects and not is_declared

    def requires_field_outside(self, names: Collection[str]) -> bool:
        """Return whether a body with no other fields than these is certain to fail, with no validator having run."""

        def does_require(top: _TopObject) -> bool:
            inside = [field for name, field in top.fields.items() if name in names]
            return any(_is_required(field) and field not in inside for field in top.fields.values())

        return self._takes_only_objects and not self.has_code and all(map(does_require, self._top_objects))

    def _tops(
        self, node: Node, extra: str | None = None, in_list: bool = False, through_code: bool = False
    ) -> Iterator[_TopObject | None]:
        """Yield all that can get the body or its elements. None stands for anything that is not a plain model.

        A model behind a validator that sees the body first counts as plain only with `through_code`.
        """
        has_code = node["type"] in ("function-before", "function-wrap") or node.get("custom_init")
        extra = node.get("extra_behavior") or node.get("config", {}).get("extra_fields_behavior") or extra
        if node["type"] in ("model-fields", "typed-dict", "dataclass-args"):
            by_name = (
                node["fields"]
                if isinstance(node["fields"], dict)
                else {field["name"]: field for field in node["fields"]}
            )
            by_alias = {alias: field for field in by_name.values() for alias in _field_names(field)}
            yield _TopObject(by_name | by_alias, extra)
        elif node["type"] == "list" and "items_schema" in node and not in_list:
            yield from self._tops(node["items_schema"], None, True, through_code)
        elif (has_code and not through_code) or not self._inner(node):
            yield None
        else:
            for inner in self._inner(node):
                yield from self._tops(inner, extra, in_list, through_code)

    def _is_sequence(self, node: Node) -> bool:
        return node["type"] in SEQUENCES or any(map(self._is_sequence, self._inner(node)))

    def _inner(self, node: Node) -> list[Node]:
        """Return the schemas to which a wrapper, a reference or a union hands the same value."""
        if node["type"] == "definition-ref":
            return [next(target for target in self._nodes if target.get("ref") == node["schema_ref"])]
        if inner := node.get("schema") or node.get("json_schema") or node.get("lax_schema"):
            return [inner]
        choices = node.get("choices", ())
        if isinstance(choices, dict):
            choices = choices.values()
        return [choice[0] if isinstance(choice, tuple) else choice for choice in choices]


def schemas_in(schema: Any) -> Iterator[Node]:
    pending = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list | tuple):
            pending += node
        elif isinstance(node, dict) and isinstance(node.get("type"), str):
            yield node
            pending += [value for name, value in node.items() if name not in _NOT_SCHEMAS]
        elif isinstance(node, dict):
            pending += node.values()


def _is_required(field: Node) -> bool:
    return bool(field["schema"]["type"] != "default" and field.get("required", True) and field.get("init", True))


def _is_nested_list(node: Node) -> bool:
    inner_schemas = schemas_in(node.get("items_schema"))
    return node["type"] in SEQUENCES and any(inner["type"] in SEQUENCES for inner in inner_schemas)


def _holds_many(node: Node) -> bool:
    return any(inner["type"] in (*SEQUENCES, "dict", "definition-ref") for inner in schemas_in(node))


def _field_names(node: Node) -> Iterator[str]:
    """Yield the names of a node's fields, or its own name and every name in its alias."""
    pending = [node.get("name"), node.get("validation_alias")]
    if isinstance(node.get("fields"), dict):
        pending += node["fields"]
    while pending:
        name = pending.pop()
        if isinstance(name, list):
            pending += name
        elif isinstance(name, str):
            yield name


_building = threading.Lock()


def rewritten(schema: Any, change: Change) -> Any:
    """Return a copy of a core schema in which `change` has replaced each node, from the inside to the outside."""
    if type(schema) in (list, tuple):
        return type(schema)(rewritten(item, change) for item in schema)
    if not isinstance(schema, dict):
        return schema
    if not isinstance(schema.get("type"), str):  # It is no node, but fields by their names or choices by their tags.
        return {name: rewritten(child, change) for name, child in schema.items()}
    return change({name: part if name in _KEPT_AS_IT_IS else rewritten(part, change) for name, part in schema.items()})


def build(kind: Callable[[Any], T], schema: Any) -> T:
    """Return a SchemaValidator or a SchemaSerializer that follows the schema in all its parts.

    For a model that is marked complete, pydantic would ignore the schema and use what the class has built already. Only
    pydantic 2.13 and later have an option against that, so the marks are taken off for the moment.
    """
    with _building:
        classes = [node["cls"] for node in schemas_in(schema) if node["type"] in ("model", "dataclass")]
        complete = [model for model in classes if vars(model).get(_COMPLETE)]
        for model in complete:
            setattr(model, _COMPLETE, False)
        try:
            return kind(schema)
        finally:
            for model in complete:
                setattr(model, _COMPLETE, True)
