"""Reaching into constructs, ours and the user's."""

from typing import Any

from aws_cdk import RemovalPolicy, Stack, Token
from constructs import IConstruct


def keep(holder: Any, policy: RemovalPolicy) -> None:
    """Apply a removal policy to something that holds messages, with its resource policy and its dead-letter queue."""
    holder.apply_removal_policy(policy)
    resource_policy: Any = holder.node.try_find_child("Policy")
    if resource_policy is not None:
        resource_policy.apply_removal_policy(policy)
    if dead_letters := getattr(holder, "dead_letter_queue", None):
        keep(dead_letters.queue, policy)


def policy_of(holder: IConstruct) -> IConstruct:
    return holder.node.find_child("Policy")


def setting(construct: Any, name: str) -> Any:
    """A property of the resource behind a construct, as far as it is known. Typed getters cannot read lazy values."""
    return Stack.of(construct).resolve(construct.node.default_child._cfn_properties.get(name))


def is_known(value: object) -> bool:
    if isinstance(value, str) and "{Token[" not in value:  # Spares a round trip to Node.
        return True
    return not Token.is_unresolved(value)
