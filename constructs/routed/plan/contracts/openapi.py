"""The terms of requests as an OpenAPI 3.1 document, and back. A request's schema has `path`, `query` and `body`."""

from collections.abc import Iterator, Sequence
from typing import Any

from routed.plan.contracts.components import Components, as_read, definitions_in
from routed.plan.contracts.terms import OURS, Term
from routed.plan.manifest import Schema

MEDIA = "x-media-type"
"""On the schema of a body that is not JSON."""
_JSON, _ALSO = "application/json", "x-routed-also"
_PROBLEM = {
    "description": "An error",
    "content": {
        "application/problem+json": {
            "schema": {
                "type": "object",
                "properties": {
                    **{name: {"type": "string"} for name in ("title", "detail", "request_id")},
                    "status": {"type": "integer"},
                    "errors": {"type": "array", "items": {"type": "object"}},
                },
            }
        }
    },
}


def written(terms: Sequence[Term], info: dict[str, str]) -> dict[str, Any]:
    """Where stages or APIs have one method and path, the first is the operation, and it holds the others."""
    components, paths = Components(draft_7=False), dict[str, Any]()
    for term in terms:
        route, operation = term.source.values(), _operation(term, components)
        first = paths.setdefault(route["path"].replace("+}", "}"), {}).setdefault(route["method"].lower(), operation)
        if first is not operation:
            first.setdefault(_ALSO, []).append(operation)
    scheme = {"type": "apiKey", "in": "header", "name": "Authorization", "description": "A token, or an IAM signature"}
    shared = {
        "schemas": components.schemas,
        "responses": {"Problem": _PROBLEM},
        "securitySchemes": {"authorizer": scheme},
    }
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": shared}


def read(document: dict[str, Any]) -> Iterator[Term]:
    shared = definitions_in(document)
    for first in (each for path in document["paths"].values() for each in path.values()):
        for operation in (first, *first.get(_ALSO, ())):
            inputs = [(each["in"], each["name"], each["schema"], each["required"]) for each in operation["parameters"]]
            if body := operation.get("requestBody"):
                inputs.append(("body", "", _schema_in(body), body["required"]))
            answers = [_schema_in(each) for status, each in operation["responses"].items() if status != "default"]
            response = as_read(answers[0] if len(answers) == 1 else {"anyOf": answers})
            request = as_read(request_schema(inputs))
            yield Term.of(operation[OURS], is_received=True, schema=request | shared, response=response | shared)


def request_schema(inputs: Sequence[tuple[str, str, Schema, bool]]) -> Schema:
    """From the place, the name and the schema of each input, and whether it is required."""

    def holding(parts: Sequence[tuple[str, Schema, bool]]) -> Schema:
        required = [name for name, _, is_required in parts if is_required]
        return {"type": "object", "properties": {name: schema for name, schema, _ in parts}, "required": required}

    texts = [(place, holding([each[1:] for each in inputs if each[0] == place]), True) for place in ("path", "query")]
    return holding(
        texts + [(place, schema, is_required) for place, _, schema, is_required in inputs if place == "body"][:1]
    )


def _operation(term: Term, components: Components) -> dict[str, Any]:
    route, parts = term.source.values(), term.schema["properties"]
    own = {"$defs": term.schema.get("$defs", {})}
    operation: dict[str, Any] = {"summary": term.handler, **({"description": term.doc} if term.doc else {})}
    operation["parameters"] = [
        {
            "name": name,
            "in": place,
            "required": name in parts[place]["required"],
            "schema": components.add(schema | own),
        }
        for place in ("path", "query")
        for name, schema in parts[place]["properties"].items()
    ]
    if "body" in parts:
        content = _content(parts["body"] | own, components)
        operation["requestBody"] = {"required": "body" in term.schema["required"], **content}
    operation["responses"] = {
        **_responses(term.response or {}, route["status"], components),
        "default": {"$ref": "#/components/responses/Problem"},
    }
    security = [] if route["public"] else [{"authorizer": list(route["scopes"])}]
    return operation | {"security": security, "tags": [term.source.name], OURS: term.about()}


def _responses(schema: Schema, status: int, components: Components) -> dict[str, Any]:
    options = schema.get("anyOf", [schema])
    bodies = [each for each in options if each.get("type") != "null"]
    empty = {str(204 if status == 200 else status): {"description": "No content"}} if bodies != options else {}
    if not bodies or (empty and status != 200):
        return {str(status): {"description": "The result", **_content(schema, components)}} if bodies else empty
    notes = {name: each for name, each in schema.items() if name in ("$defs", MEDIA)}
    whole = (bodies[0] if len(bodies) == 1 else {"anyOf": bodies}) | notes
    return {str(status): {"description": "The result", **_content(whole, components)}, **empty}


def _content(schema: Schema, components: Components) -> dict[str, Any]:
    plain = {name: each for name, each in schema.items() if name != MEDIA}
    return {"content": {schema.get(MEDIA, _JSON): {"schema": components.add(plain)}}}


def _schema_in(holder: dict[str, Any]) -> Schema:
    for media, each in holder.get("content", {}).items():
        return dict(each["schema"], **({} if media == _JSON else {MEDIA: media}))
    return {"type": "null"}
