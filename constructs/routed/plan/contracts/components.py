"""The schemas that a document's parts share, under names that follow from the models'."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from routed.plan.contracts.schemas import KEYS
from routed.plan.contracts.values import admits, choices, resolved
from routed.plan.manifest import Schema

_ONE = ("items", "additionalProperties", "additionalItems", "propertyNames", "contentSchema", "not", KEYS)
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")
_NAMED = ("properties", "patternProperties")


class Components:
    """`draft_7` is for AsyncAPI, whose tuples and discriminators have older forms."""

    def __init__(self, *, draft_7: bool) -> None:
        self.schemas: dict[str, Schema] = {}
        self._draft_7 = draft_7
        self._names: dict[str, str] = {}
        """By a definition's text, with that of all that it refers to."""

    def add(self, root: Schema) -> Schema:
        """The schema, referring to the shared definitions. A model at its top becomes one too."""
        definitions, top = dict(root.get("$defs", {})), {name: each for name, each in root.items() if name != "$defs"}
        if "properties" in top and (title := top.get("title")) and title not in definitions:
            definitions[title], top = top, {"$ref": f"#/$defs/{title}"}
        used = {name: definitions[name] for name in _closure(top, definitions)}
        names = {name: self._name(name, [used[each] for each in _closure({"$ref": name}, used)]) for name in used}

        def written(node: Schema) -> Schema:
            if "$ref" in node:
                node["$ref"] = f"#/components/schemas/{names[_target(node)]}"
            if "default" in node and not _fits(node, root):  # Both standards' validators refuse such a default.
                del node["default"]
            if tag := node.pop("discriminator", None):
                node["x-discriminator" if self._draft_7 else "discriminator"] = {"propertyName": tag["propertyName"]}
            if self._draft_7 and "prefixItems" in node:
                node |= {"additionalItems": node["items"]} if "items" in node else {}
                node["items"] = node.pop("prefixItems")
            return node

        self.schemas |= {names[name]: _mapped(each, written) for name, each in used.items()}
        return dict(_mapped(top, written))

    def _name(self, name: str, content: list[Schema]) -> str:
        if (text := json.dumps([name, content], sort_keys=True)) not in self._names:
            plain = re.sub(r"[^A-Za-z0-9_]", "_", name)
            count = sum(each.partition("-")[0] == plain for each in self._names.values())
            self._names[text] = f"{plain}-{count + 1}" if count else plain
        return self._names[text]


def definitions_in(document: dict[str, Any]) -> Schema:
    """To put beside a schema of the document, which then stands alone."""
    shared = document.get("components", {}).get("schemas", {})
    return {"$defs": {name: as_read(each) for name, each in shared.items()}}


def as_read(schema: Schema) -> Schema:
    def read(node: Schema) -> Schema:
        if "x-discriminator" in node:
            node["discriminator"] = node.pop("x-discriminator")
        if isinstance(node.get("items"), list):
            node["prefixItems"] = node.pop("items")
            node |= {"items": node.pop("additionalItems")} if "additionalItems" in node else {}
        return node

    return dict(_mapped(schema, read))


def nodes(schema: Schema) -> Iterator[Schema]:
    found: list[Schema] = []
    for each in (schema, *schema.get("$defs", {}).values()):
        _mapped(each, lambda node: found.append(node) or node)  # type: ignore[func-returns-value]
    return iter(found)


def _mapped(node: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy, with `change` applied to each schema in it. A property may be called "default", so places are named."""
    if isinstance(node, list):
        return [_mapped(each, change) for each in node]
    if not isinstance(node, dict):
        return node
    inner = {name: _mapped(node[name], change) for name in (*_ONE, *_LISTED) if name in node}
    inner |= {name: {key: _mapped(each, change) for key, each in node[name].items()} for name in _NAMED if name in node}
    return change(node | inner)


def _target(node: Schema) -> str:
    return str(node["$ref"]).rpartition("/")[2]


def _closure(top: Schema, definitions: Schema) -> list[str]:
    names: list[str] = []
    pending = [top]
    while pending:
        for name in (_target(each) for each in nodes(pending.pop()) if "$ref" in each):
            if name not in names:
                names.append(name)
                pending.append(definitions[name])
    return names


def _fits(node: Schema, root: Schema) -> bool:
    value = node["default"]
    options = choices(resolved(node, root), root)
    if value in ([], {}):
        return any(
            each.get("type") == ("array" if value == [] else "object")
            and not each.keys() & {"minItems", "required", "minProperties"}
            for each in options
        )
    return any(admits(each, value) for each in options)
