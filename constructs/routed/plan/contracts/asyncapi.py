"""The terms of messages as an AsyncAPI 3.0 document, and back."""

import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from routed.plan.contracts.components import Components, as_read, definitions_in
from routed.plan.contracts.schemas import schema_within
from routed.plan.contracts.terms import OURS, Term


def written(terms: Sequence[Term], info: dict[str, str]) -> dict[str, Any]:
    components, channels, operations = Components(draft_7=True), dict[str, Any](), dict[str, Any]()
    names: dict[Hashable, str] = {}

    def refer(term: Term, place: Hashable, address: str | None, message: dict[str, Any]) -> dict[str, Any]:
        if place not in names:
            names[place] = _new_name(f"{term.source.kind} {address or term.function + ' reply'}", channels)
            channels[names[place]] = {"address": address, "messages": {}}
        messages = channels[names[place]]["messages"]
        name = next((name for name, each in messages.items() if each == message), None)
        messages[name := name or _new_name(term.key or "any", messages)] = message
        channel = f"#/channels/{names[place]}"
        return {"channel": {"$ref": channel}, "messages": [{"$ref": f"{channel}/messages/{name}"}]}

    for term in terms:
        source, action = term.source, "receive" if term.is_received else "send"
        place = term.resource or (term.stack, term.function, source.name)
        address = source.resource if source.shared else f"{term.function}/{source.name}"
        operation = {"action": action, **refer(term, place, address, _message(term, components))}
        operation |= {name: text for name, text in (("summary", term.handler), ("description", term.doc)) if text}
        if term.response is not None:
            reply = {"payload": components.add(term.response)}
            operation["reply"] = refer(term, (place, "reply"), None, reply)
        name = _new_name(f"{term.function} {action} {source.name} {term.key or 'any'}", operations)
        operations[name] = operation | {OURS: term.about()}
    parts = {"channels": channels, "operations": operations, "components": {"schemas": components.schemas}}
    return {"asyncapi": "3.0.0", "info": info, "defaultContentType": "application/json", **parts}


def read(document: dict[str, Any]) -> Iterator[Term]:
    shared = definitions_in(document)

    def payload(referrer: dict[str, Any]) -> Any:
        _, _, channel, _, message = referrer["messages"][0]["$ref"].split("/")
        return as_read(document["channels"][channel]["messages"][message].get("payload", {}))

    for operation in document["operations"].values():
        response = payload(operation["reply"]) | shared if "reply" in operation else None
        is_received, schema = operation["action"] == "receive", payload(operation)
        layout = Term.of(operation[OURS], is_received=is_received, schema={}, response=None).source.layout
        for name in layout.payload:
            schema = schema["properties"][name]
        yield Term.of(operation[OURS], is_received=is_received, schema=schema | shared, response=response)


def _message(term: Term, components: Components) -> dict[str, Any]:
    layout = term.source.layout
    message: dict[str, Any] = {"payload": schema_within(layout.payload, components.add(term.schema))}
    message |= {"name": term.key} if term.key else {}
    message |= {"contentType": "application/octet-stream"} if term.raw and not layout.payload else {}
    if term.key and hasattr(term.source, "key_from"):
        message["description"] = f"Its key is in the {layout.key_place}."
        if layout.attribute:
            message["headers"] = {
                "type": "object",
                "properties": {layout.attribute: {"type": "string", "const": term.key}},
            }
    return message


def _new_name(words: str, taken: dict[str, Any]) -> str:
    name = plain = re.sub(r"[^A-Za-z0-9]+", "_", words).strip("_") or "_"
    number = 1
    while name in taken:
        name = f"{plain}-{(number := number + 1)}"
    return name
