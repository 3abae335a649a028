"""A deployed stack's sources, found through the outputs that the construct adds."""

import json
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from botocore.config import Config
from botocore.exceptions import ClientError

from routed.cli.output import MISUSED, CommandError
from routed.plan.description import OUTPUT_DESCRIPTION, OWN_KINDS
from routed.registry.errors import nearest, quoted
from routed.registry.layout import Layout
from routed.registry.source import Source, kind_class
from routed.runtime.aws.client import error_code
from routed.runtime.aws.session import Clients

_LONGEST_INVOCATION = 910
AT_ONCE = 32
"""Sources that a command asks about."""


@dataclass(frozen=True)
class DeployedSource:
    source: str
    kind: str
    function: str
    lambda_name: str
    package: str | None = None
    default_key: str | None = None
    address: str | None = None
    """The ARN that producers send to, where that is not the queue."""
    buses: dict[str, str] = field(default_factory=dict)
    queue: str | None = None
    failure_bucket: str | None = None
    failure_queue: str | None = None
    archive: str | None = None
    alias: str | None = None
    api: str | None = None
    """The id of an HTTP API."""
    places: list[Any] | None = None
    """Of the key and the payload, if not the usual ones."""

    @property
    def layout(self) -> Layout:
        attribute, field, payload = self.places or Layout()[:3]
        return Layout(attribute, tuple(field), tuple(payload), self.default_key)

    @property
    def target(self) -> str:
        """The name by which the function is called."""
        return f"{self.lambda_name}:{self.alias}" if self.alias else self.lambda_name

    @property
    def declared(self) -> type[Source]:
        try:
            found: type[Source] = kind_class(self.package or OWN_KINDS + self.kind, self.kind)
        except ImportError:
            raise CommandError(f'{self.label} is a "{self.kind}", whose package is not installed here.') from None
        return found

    @property
    def label(self) -> str:
        return f"{self.function}/{self.source}"


def sources_in(stack: Any) -> list[DeployedSource]:
    found = []
    for output in (each for each in stack.get("Outputs", ()) if each.get("Description") == OUTPUT_DESCRIPTION):
        about = json.loads(output["OutputValue"])
        known = {name: value for name, value in about.items() if name in DeployedSource.__dataclass_fields__}
        found.append(DeployedSource(**known, lambda_name=about["lambda"]))
    return found


class Deployment:
    def __init__(self, stack: str | None, profile: str | None, region: str | None, function: str | None) -> None:
        self._stack, self._function = stack, function
        self._session = Clients(profile, region or _region_variable())
        self._lock = threading.Lock()
        self._clients: dict[tuple[str, str | None], Any] = {}

    def client(self, service: str, region: str | None = None) -> Any:
        with self._lock:
            if (service, region) not in self._clients:
                # A retried invocation would run the handler twice.
                once = Config(read_timeout=_LONGEST_INVOCATION, retries={"total_max_attempts": 1}, tcp_keepalive=True)
                usual = Config(retries={"mode": "standard"}, max_pool_connections=2 * AT_ONCE)
                self._clients[service, region] = self._session.create(
                    service, region, once if service == "lambda" else usual
                )
            return self._clients[service, region]

    def call(self, service: str, operation: str, region: str | None = None, /, **params: Any) -> Any:
        return getattr(self.client(service, region), operation)(**params)

    def every(self, service: str, operation: str, items: str, **params: Any) -> Iterator[Any]:
        """The items of all pages."""
        return filter(None, self.client(service).get_paginator(operation).paginate(**params).search(f"{items}[]"))

    def invoke(self, source: DeployedSource, event: bytes) -> tuple[Any, str | None]:
        """The function's response, and its error if it failed."""
        try:
            answer = self.call("lambda", "invoke", FunctionName=source.target, Payload=event)
        except ClientError as refused:
            return None, error_code(refused)
        response = json.loads(answer["Payload"].read() or "null")
        if "FunctionError" not in answer:
            return response, None
        return response, f"{response.get('errorType', 'Error')}: {response.get('errorMessage')}"

    @property
    def name(self) -> str:
        return str(self._stacks[0]["StackName"])

    def resources(self, kind: str) -> list[str]:
        """The physical ids of a type of resource, in the stack and those nested in it."""
        return [identity for stack in self._stacks for identity in self._resources(stack, kind)]

    def sources(self, name: str | None = None) -> list[DeployedSource]:
        """A source that several functions consume is listed once for each."""
        found = [source for stack in self._stacks for source in sources_in(stack)]
        if not found:
            raise CommandError(f'the stack "{self.name}" has no RoutedFunction.', MISUSED)
        for what, wanted in (("function", self._function), ("source", name)):
            known = sorted({getattr(each, what) for each in found})
            if wanted is not None and wanted not in known:
                raise CommandError(f'{self.name} has no {what} "{wanted}".{nearest(wanted, known)}', MISUSED)
            found = [each for each in found if wanted in (None, getattr(each, what))]
        return sorted(found, key=lambda each: (each.function, each.source))

    @cached_property
    def _stacks(self) -> list[Any]:
        stacks = [self._describe(self._stack) if self._stack else self._only_stack()]
        for stack in stacks:
            stacks += map(self._describe, self._resources(stack, "AWS::CloudFormation::Stack"))
        return stacks

    def _resources(self, stack: Any, kind: str) -> list[str]:
        every = self.every(
            "cloudformation", "list_stack_resources", "StackResourceSummaries", StackName=stack["StackName"]
        )
        return [
            each["PhysicalResourceId"]
            for each in every
            if each["ResourceType"] == kind and each.get("PhysicalResourceId")
        ]

    def _describe(self, name: str) -> Any:
        try:
            return self.call("cloudformation", "describe_stacks", StackName=name)["Stacks"][0]
        except ClientError as error:
            if "does not exist" not in str(error):
                raise
            raise CommandError(f'there is no stack "{name}" in {self._session.region}.', MISUSED) from None

    def _only_stack(self) -> Any:
        stacks = list(self.every("cloudformation", "describe_stacks", "Stacks"))
        roots = {each.get("RootId") or each["StackId"] for each in stacks if sources_in(each)}
        ours = [each for each in stacks if each["StackId"] in roots and each["StackStatus"] != "DELETE_COMPLETE"]
        if len(ours) != 1:
            names = quoted(each["StackName"] for each in ours)
            raise CommandError(f"name the stack with --stack. In {self._session.region} there are: {names}.", MISUSED)
        return ours[0]


def _region_variable() -> str | None:
    """The CDK and AWS command lines read AWS_REGION; boto3 does not."""
    return os.environ.get("AWS_REGION")
