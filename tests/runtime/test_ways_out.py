"""What a handler publishes or returns is validated once, and keeps its types, on every way out."""

import dataclasses
import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, computed_field, field_serializer, model_validator
from pydantic.dataclasses import dataclass

from routed import EventRegistry, Get, Invoke, PublishError, Queue, Response
from routed.runtime.body.writing import json_value, untyped_json
from routed.testing import Harness


class Ticket(BaseModel):
    id: str

    @model_validator(mode="after")
    def add_prefix(self):
        self.id = f"T-{self.id}"
        return self


class Wrapped(BaseModel):
    id: str

    @model_validator(mode="wrap")
    @classmethod
    def add_prefix(cls, value, validate):
        valid = validate(value)
        valid.id = f"T-{valid.id}"
        return valid


@dataclass
class Slip:
    id: str

    @model_validator(mode="after")
    def add_prefix(self):
        self.id = f"T-{self.id}"
        return self


class Holder(BaseModel):
    ticket: Ticket


def publishing(model, make):
    """Return the harness after one payload was published, and the body that arrived."""
    registry, bodies = EventRegistry(), []
    publisher = registry.publishes(Queue("q"), "K", model)
    registry.register("Go", lambda request: publisher.send(make()), source=Invoke())
    registry.register("K", lambda body: bodies.append(body), str, source=Queue("q"))
    harness = Harness(registry)
    harness.send("invoke", {})
    return harness, bodies[0]


def published(model, make):
    return publishing(model, make)[1]


def returned(model, make, *middleware):
    def handle() -> model:
        return make()

    registry = EventRegistry()
    registry.register(None, handle, source=Get("/", public=True))
    for layer in middleware:
        registry.use(layer)
    return Harness(registry).http.get("/").content.decode()


def returned_through_middleware(model, make):
    return returned(model, make, lambda delivery, call_next: call_next())


each_way = pytest.mark.parametrize("way", [published, returned, returned_through_middleware])


@each_way
@pytest.mark.parametrize(
    ("model", "make"),
    [
        (Ticket, lambda: Ticket(id="1")),
        (Ticket, lambda: {"id": "1"}),
        (Wrapped, lambda: Wrapped(id="1")),
        (Slip, lambda: Slip(id="1")),
        (list[Ticket], lambda: [Ticket(id="1")]),
        (Holder | Ticket | None, lambda: Ticket(id="1")),
        (dict[str, Ticket], lambda: {"a": Ticket(id="1")}),
        (Holder, lambda: {"ticket": Ticket(id="1")}),
        (Holder, lambda: {"ticket": {"id": "1"}}),
    ],
)
def test_a_validator_runs_once(way, model, make):
    assert '{"id":"T-1"}' in way(model, make)


@each_way
def test_a_validator_in_an_annotation_still_runs_on_an_instance(way):
    def shout(ticket):
        return ticket.model_copy(update={"id": f"{ticket.id}!"})

    assert way(Annotated[Ticket, AfterValidator(shout)], lambda: Ticket(id="1")) == '{"id":"T-1!"}'


def test_the_harness_shows_what_was_published_without_validating_it_again():
    harness, _ = publishing(Ticket, lambda: Ticket(id="1"))
    assert [ticket.id for ticket in harness.published("q")] == ["T-1"]


def test_what_is_no_instance_is_still_validated():
    with pytest.raises(PublishError, match="invalid Ticket: id: missing"):
        published(Ticket, dict)


class Priced(BaseModel):
    model_config = ConfigDict(extra="allow")
    unit_price: Decimal = Field(alias="unitPrice")
    details: dict[str, Any] = {}


@dataclasses.dataclass
class Carrier:
    row: dict
    price: Decimal


class Derived(BaseModel):
    row: dict
    price: Decimal

    @field_serializer("row")
    def without_key(self, row):
        return {name: value for name, value in row.items() if name != "pk"}

    @field_serializer("price")
    def rounded(self, price):
        return round(price, 1)

    @computed_field
    def copied(self) -> dict:
        return {"n": Decimal("3")}


LONG = "0.12345678901234567890123456789012345678"
ROW = {"count": Decimal("3"), "share": Decimal(LONG), "sizes": {Decimal("1.50")}, "name": "3"}
ROW_JSON = f'{{"count":3,"share":{LONG},"sizes":[1.50],"name":"3"}}'
PRICED = Priced(unitPrice=Decimal("3"), details=ROW, more=Decimal("4"))
PRICED_JSON = f'{{"unitPrice":"3","details":{ROW_JSON},"more":4}}'


@each_way
@pytest.mark.parametrize(
    ("model", "value", "expected"),
    [
        (dict, ROW, ROW_JSON),
        (Any, ROW, ROW_JSON),
        (Mapping[str, Any], ROW, ROW_JSON),
        (list[dict[str, Any]], [ROW], f"[{ROW_JSON}]"),
        (dict[str, Decimal], {"a": Decimal("3")}, '{"a":"3"}'),
        (dict, {Decimal("3"): Decimal("NaN")}, '{"3":"NaN"}'),
        (Priced, PRICED, PRICED_JSON),
        (list[Priced], [PRICED], f"[{PRICED_JSON}]"),
        (Any, Carrier(ROW, Decimal("3")), f'{{"row":{ROW_JSON},"price":"3"}}'),
        (dict, {"inner": PRICED}, f'{{"inner":{PRICED_JSON}}}'),
    ],
)
def test_a_decimal_is_a_number_unless_an_annotation_says_decimal(way, model, value, expected):
    assert way(model, lambda: value) == expected


def test_a_serializer_or_a_computed_field_may_return_a_plain_dict():
    written = returned(Derived, lambda: Derived(row={"pk": 1, "n": Decimal("3")}, price=Decimal("1.25")))
    assert written == '{"row":{"n":3},"price":"1.2","copied":{"n":3}}'


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_direct_call_returns_an_annotated_decimal_as_a_string(idempotent):
    def price(request) -> dict[str, Decimal]:
        return {"price": Decimal("19.90")}

    registry = EventRegistry()
    registry.register("K", price, source=Invoke(), idempotent=idempotent)
    assert Harness(registry).send("invoke", {}) == {"price": "19.90"}


def test_a_response_writes_decimals_as_numbers():
    assert returned(Response, lambda: Response(ROW, 201)) == ROW_JSON


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_direct_call_returns_decimals_as_numbers(idempotent):
    registry = EventRegistry()
    registry.register("K", lambda request: ROW, source=Invoke(), idempotent=idempotent and (lambda request: "key"))
    harness = Harness(registry)
    for _ in range(2):
        assert harness.send("invoke", {}) == {"count": 3, "share": Decimal(LONG), "sizes": [1.5], "name": "3"}


VALUES = st.recursive(
    st.none() | st.integers() | st.text() | st.decimals(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(VALUES)
def test_any_plain_value_is_read_back_exactly(value):
    assert json.loads(untyped_json(value), parse_float=Decimal) == value
    assert json.loads(untyped_json(json_value(value)), parse_float=Decimal) == value
