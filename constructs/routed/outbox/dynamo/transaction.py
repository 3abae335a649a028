"""The writes to DynamoDB that commit together with what a handler publishes."""

import re
from collections.abc import Callable
from copy import deepcopy
from typing import Any, Literal, NamedTuple

from routed.registry.errors import RoutedError

Kind = Literal["put", "update", "delete", "check"]
_OF_ANY_KIND = ("ConditionExpression", "ExpressionAttributeNames", "ExpressionAttributeValues")
_REQUIRED: dict[Kind, tuple[str, ...]] = {
    "put": ("Item",),
    "update": ("Key", "UpdateExpression"),
    "delete": ("Key",),
    "check": ("Key", "ConditionExpression"),
}
_IN_A_CALL = {"put": "Put", "update": "Update", "delete": "Delete", "check": "ConditionCheck"}
_WITH_VALUES = ("Item", "Key", "ExpressionAttributeValues")
_PLACEHOLDER = re.compile(r"[#:]\w+")


class CommitError(RoutedError, RuntimeError):
    """A transaction was not committed, or it is not known whether it was. It is never half done."""

    safe = False


class ConditionFailed(CommitError):
    """The condition of an action was false, so nothing was written or published."""

    safe = True

    def __init__(self, text: str, action: "Action | None" = None) -> None:
        super().__init__(text)
        self.action = action


class Action(NamedTuple):
    """One call of a `Transaction`'s method, as the handler made it."""

    kind: Kind
    table: str
    keywords: dict[str, Any]


class Transaction:
    """Collects writes to DynamoDB tables. They commit in one call, with the handler's messages, when it has returned.

    Each method takes a table's name, and the keywords of the method of boto3's `Table` that it stands for.
    """

    def __init__(self) -> None:
        self.actions: list[Action] = []
        """The actions that are not committed yet."""
        self.commit_through_outbox: Callable[[], None] | None = None
        """The outbox sets this while the handler runs."""

    def put(self, table: str, /, **keywords: Any) -> None:
        """As `Table.put_item`."""
        self._add("put", table, keywords)

    def update(self, table: str, /, **keywords: Any) -> None:
        """As `Table.update_item`."""
        self._add("update", table, keywords)

    def delete(self, table: str, /, **keywords: Any) -> None:
        """As `Table.delete_item`."""
        self._add("delete", table, keywords)

    def check(self, table: str, /, **keywords: Any) -> None:
        """Commit only if the `ConditionExpression` holds for the item with this `Key`."""
        self._add("check", table, keywords)

    def commit(self) -> None:
        """Commit now, so that the handler can catch `ConditionFailed`. What follows starts a new transaction."""
        if self.commit_through_outbox is None:
            raise CommitError("this Transaction belongs to no running handler")
        self.commit_through_outbox()

    def _add(self, kind: Kind, table: str, keywords: dict[str, Any]) -> None:
        if not isinstance(table, str) or not table:
            raise TypeError(f"Transaction.{kind} needs the table's name first, as in {kind}(table.name, …)")
        allowed = dict.fromkeys((*_REQUIRED[kind], *_OF_ANY_KIND))
        if not set(_REQUIRED[kind]) <= keywords.keys() <= allowed.keys():
            raise TypeError(
                f"Transaction.{kind} needs {' and '.join(_REQUIRED[kind])}, and takes only {', '.join(allowed)}"
            )
        action = Action(kind, table, deepcopy(keywords))
        in_call_form(action)  # A value that DynamoDB cannot hold raises here, where the handler gave it.
        self.actions.append(action)


def in_call_form(action: Action) -> dict[str, Any]:
    """Return an action as `TransactWriteItems` takes it. Values and conditions are converted as in boto3."""
    from boto3.dynamodb.conditions import ConditionBase, ConditionExpressionBuilder
    from boto3.dynamodb.types import TypeSerializer

    fields: dict[str, Any] = action.keywords | {"TableName": action.table}
    if isinstance(condition := fields.get("ConditionExpression"), ConditionBase):
        text, names, values = ConditionExpressionBuilder().build_expression(condition)
        suffix = _free_suffix({*names, *values}, fields)
        fields["ConditionExpression"] = _PLACEHOLDER.sub(lambda found: found[0] + suffix, text)
        for keyword, generated in (("ExpressionAttributeNames", names), ("ExpressionAttributeValues", values)):
            if generated:
                fields[keyword] = fields.get(keyword, {}) | {name + suffix: value for name, value in generated.items()}
    for name in _WITH_VALUES:
        if name in fields:
            fields[name] = TypeSerializer().serialize(fields[name])["M"]
    return {_IN_A_CALL[action.kind]: fields}


def _free_suffix(generated: set[str], fields: dict[str, Any]) -> str:
    """Return a suffix that makes boto3's placeholders differ from all that the handler defines or uses."""
    taken = {
        *fields.get("ExpressionAttributeNames", ()),
        *fields.get("ExpressionAttributeValues", ()),
        *_PLACEHOLDER.findall(fields.get("UpdateExpression", "")),
    }
    suffix = ""
    while any(name + suffix in taken for name in generated):
        suffix += "_"
    return suffix


def as_read_back(action: Action) -> Action:
    """Return a copy of an action, with its values as boto3 would read them from a table. A condition stays as it is."""
    from boto3.dynamodb.types import TypeDeserializer, TypeSerializer

    keywords = deepcopy(action.keywords)
    for name in _WITH_VALUES:
        if name in keywords:
            keywords[name] = TypeDeserializer().deserialize(TypeSerializer().serialize(keywords[name]))
    return action._replace(keywords=keywords)
