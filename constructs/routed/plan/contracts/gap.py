"""One way in which a schema offers what another does not take, and the words for its two sides."""

import json
from enum import IntEnum
from typing import Any, NamedTuple

from routed.plan.contracts.values import NO_EXAMPLE, finite_values
from routed.plan.manifest import Schema


class Weight(IntEnum):
    UNJUDGED = 0
    SOME = 1
    """Some value is refused, or loses a field."""
    ALL = 2


class Gap(NamedTuple):
    kind: str
    offered: str = ""
    taken: str = ""
    """With `offered`, in words."""
    weight: Weight = Weight.SOME
    example: Any = NO_EXAMPLE
    """Offered, and not taken."""
    path: tuple[str, ...] = ()

    @property
    def subject(self) -> str:
        return f'"{".".join(self.path).replace(".[]", "[]")}"' if self.path else "the payload"


def in_words(nodes: list[Schema]) -> str:
    def word(node: Schema) -> str:
        if "const" in node or "enum" in node:
            return listed(finite_values(node) or [])
        return str(node.get("format") or ("properties" in node and node.get("title")) or node.get("type", "anything"))

    return "/".join(dict.fromkeys(map(word, nodes)))


def listed(values: list[Any]) -> str:
    return " or ".join(map(json.dumps, values[:8])) + " or more" * (len(values) > 8)


def limit_in_words(name: str, node: Schema) -> str:
    return f"{name} {json.dumps(node[name])}" if name in node else f"no {name}"
