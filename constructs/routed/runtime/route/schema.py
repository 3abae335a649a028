"""What a model's core schema says about the bodies that it takes."""

from collections.abc import Iterator, Mapping
from typing import Any

Node = Mapping[str, Any]
_SEQUENCES = {"list", "tuple", "named-tuple", "set", "frozenset", "deque", "generator"}
_OBJECTS = {"model", "typed-dict", "dataclass", "dict"}
_NOT_SCHEMA = {"metadata", "serialization", "default", "expected"}


class Traits:
    def __init__(self, schema: Node) -> None:
        self._nodes = nodes = [node for node in _walk(schema) if isinstance(node.get("type"), str)]
        self.names = {name for node in nodes for name in _field_names(node)}
        self.has_decimal = any(node["type"] == "decimal" for node in nodes)
        unions = [self._within(node) for node in nodes if node["type"] == "union"]
        self.has_int_union = any(each["type"] == "int" for union in unions for each in union)
        self.errors_per_object = max([1, *(len(node.get("fields", ())) for node in nodes)]) * max(
            [1, *map(len, unions)]
        )
        self.takes_array = self._is_sequence(schema)
        self.is_structured = any(node["type"] in _OBJECTS for node in nodes) or self._nests_lists(nodes)
        """Whether it is more than a plain value or a list of them."""
        outermost = list(self._outermost(schema))
        self._objects = [
            ({name for each in (node, *_fields(node)) for name in _field_names(each)}, _fields(node), extra)
            for node, extra in outermost
            if "fields" in node
        ]
        self._only_objects = len(self._objects) == len(outermost)
        self.all_optional = [
            names
            for names, fields, extra in self._objects
            if extra in (None, "ignore") and fields and not any(map(_is_required, fields))
        ]
        """The names in each outermost model that would take any object at all, and read nothing from it."""

    @property
    def choices(self) -> list[Any]:
        """The values of its literals and enums."""
        given = (each for node in self._nodes for each in (*node.get("expected", ()), *node.get("members", ())))
        return [getattr(each, "value", each) for each in given]

    def must_go(self, name: str) -> bool:
        """Whether some model of the body, or of each element, would refuse it for this field, and none wants it."""
        extras = [extra for _, _, extra in self._objects]
        wanted = "allow" in extras or not self._only_objects or any(name in names for names, _, _ in self._objects)
        return "forbid" in extras and not wanted

    def _outermost(
        self, node: Node, extra: str | None = None, in_list: bool = False
    ) -> Iterator[tuple[Node, str | None]]:
        extra = node.get("extra_behavior") or node.get("config", {}).get("extra_fields_behavior") or extra
        if node["type"] in ("model-fields", "typed-dict", "dataclass-args"):
            yield node, extra
        elif node["type"] == "list" and "items_schema" in node and not in_list:
            yield from self._outermost(node["items_schema"], None, True)
        elif node["type"] in ("function-before", "function-wrap") or node.get("custom_init") or not self._within(node):
            yield {"type": "any"}, None
        else:
            for each in self._within(node):
                yield from self._outermost(each, extra, in_list)

    def _nests_lists(self, nodes: list[Node]) -> bool:
        inner = (each for node in nodes if node["type"] in _SEQUENCES for each in _walk(node.get("items_schema")))
        return any(each.get("type") in _SEQUENCES for each in inner if isinstance(each.get("type"), str))

    def _is_sequence(self, node: Node) -> bool:
        return node["type"] in _SEQUENCES or any(map(self._is_sequence, self._within(node)))

    def _within(self, node: Node) -> list[Node]:
        """The schemas that a wrapper, a reference or a union hands the same value to."""
        if node["type"] == "definition-ref":
            return [next(each for each in self._nodes if each.get("ref") == node["schema_ref"])]
        choices = node.get("choices", ())
        choices = choices.values() if isinstance(choices, dict) else choices
        inner = node.get("schema") or node.get("json_schema") or node.get("lax_schema")
        return [inner] if inner else [each[0] if isinstance(each, tuple) else each for each in choices]


def _walk(schema: Any) -> Iterator[Node]:
    pending = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            is_schema = isinstance(node.get("type"), str)
            yield node
            pending += [item for name, item in node.items() if not (is_schema and name in _NOT_SCHEMA)]
        elif isinstance(node, list | tuple):
            pending += node


def _fields(node: Node) -> list[Node]:
    return list(node["fields"].values() if isinstance(node["fields"], dict) else node["fields"])


def _is_required(field: Node) -> bool:
    return bool(field.get("required", True) and field["schema"]["type"] != "default")


def _field_names(node: Node) -> Iterator[str]:
    """Also every name in an alias that is a path, or a choice of them."""
    pending = [*(node["fields"] if isinstance(node.get("fields"), dict) else ()), node.get("name")]
    pending.append(node.get("validation_alias"))
    while pending:
        if isinstance(name := pending.pop(), list):
            pending += name
        elif isinstance(name, str):
            yield name
