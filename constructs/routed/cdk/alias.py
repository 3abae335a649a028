"""The alias through which a function is triggered."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from aws_cdk import aws_lambda as lambda_
from constructs import Construct

from routed.cdk.ids import construct_id
from routed.cdk.internals import is_known
from routed.registry.source import CALLERS_ALIAS

SWEEP_ALIAS = "routed-sweep"
_ASYNCHRONOUS = ("on_failure", "on_success", "retry_attempts", "max_event_age")
"""The settings for asynchronous invocations. Lambda keeps them separately for each alias or version."""


def alias_problems(alias: object, provisioned: Any, props: Mapping[str, Any], *, has_outbox: bool) -> Iterator[str]:
    if alias is not None and not (isinstance(alias, str) and re.fullmatch(r"(?![0-9]+$)[\w-]{1,128}", alias, re.ASCII)):
        yield f'alias={alias!r} must be a name of letters, digits, - and _, such as "live".'
    if alias == CALLERS_ALIAS:
        yield f'alias="{alias}" is taken by grant_invoke. Choose another name.'
    if alias == SWEEP_ALIAS:
        yield f'alias="{alias}" is taken by the sweep of an outbox. Choose another name, such as "live".'
    for name, given in (("provisioned_concurrency", provisioned), ("snap_start", props.get("snap_start"))):
        if given and alias is None:
            yield f'{name}= applies only to a published version, which no trigger would call. Add alias="live".'
    if provisioned and props.get("snap_start"):
        yield "Lambda takes provisioned_concurrency= or snap_start=, but not both. Remove one."
    if provisioned is not None and is_known(provisioned):
        reserved = props.get("reserved_concurrent_executions")
        if type(provisioned) is not int or provisioned < 0:
            yield f"provisioned_concurrency={provisioned!r} must be a whole number."
        elif reserved is not None and is_known(reserved) and provisioned > reserved:
            yield f"provisioned_concurrency={provisioned} is above reserved_concurrent_executions={reserved}. Lower it."
        elif has_outbox and provisioned and provisioned == reserved:
            yield (
                f"provisioned_concurrency={provisioned} takes all of reserved_concurrent_executions={reserved}, so "
                "Lambda could throttle every sweep of the outbox. Reserve at least one more."
            )


def new_alias(
    scope: Construct,
    function: lambda_.Function,
    name: str,
    provisioned: int | None,
    props: Mapping[str, Any],
    layer_digest: str,
) -> lambda_.Alias:
    function.invalidate_version_based_on(layer_digest)
    return lambda_.Alias(
        scope,
        construct_id("Alias", name),
        alias_name=name,
        version=function.current_version,
        provisioned_concurrent_executions=provisioned or None,
        **asynchronous_props(props),
    )


def asynchronous_props(props: Mapping[str, Any]) -> dict[str, Any]:
    return {name: props[name] for name in _ASYNCHRONOUS if name in props}


def order_invoke_configs(scope: Construct) -> None:
    """Make a function's settings for asynchronous calls deploy one after another. Lambda can refuse two at once."""
    configs = [construct for construct in scope.node.find_all() if isinstance(construct, lambda_.CfnEventInvokeConfig)]
    for earlier, later in pairwise(configs):
        later.node.add_dependency(earlier)
