"""Http: an API with its access logs, and for each function one integration, one permission and its routes."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import jsii
from aws_cdk import CfnOutput, Duration
from aws_cdk import aws_apigatewayv2 as gateway
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from constructs import Construct

from routed.cdk import nag
from routed.cdk.alarms import metric_of
from routed.cdk.build import FunctionBuild
from routed.cdk.ids import construct_id
from routed.cdk.internals import is_known
from routed.cdk.kinds import KindCdk
from routed.cdk.stack import Resource
from routed.plan.consumer import Consumer
from routed.plan.errors import SynthError
from routed.plan.manifest import RouteInfo
from routed.registry.errors import nearest, quoted
from routed.registry.source import Source
from routed.sources.http import Http

ROUTE_QUOTA = "routed:http-route-quota"
_USUAL_ROUTE_QUOTA = 300
_LOGGED = ("requestId", "requestTime", "routeKey", "status", "responseLatency", "identity.sourceIp")
_LOGGED_ERRORS = ("error.message", "authorizer.error", "integrationErrorMessage")
_CORS_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "*")
_CORS = ("allow_credentials", "allow_headers", "allow_methods", "allow_origins", "expose_headers", "max_age")
_IAM = gateway.HttpRouteAuthorizerConfig(authorization_type="AWS_IAM")


class HttpCdk(KindCdk):
    interface, arn_attribute, exposed_as = "an apigatewayv2.IHttpApi", "api_id", "apis"
    holds_messages = uses_key = fed_by_aws = crosses_accounts = False

    def accepts(self, resource: object) -> bool:
        return hasattr(resource, "add_vpc_link")  # Which a WebSocket API lacks.

    def create(self, build: FunctionBuild, scope: Construct, source: Source) -> gateway.HttpApi:
        api = gateway.HttpApi(
            scope, construct_id("Api", source.name), api_name=f"{build.stack.stack_name}-{source.name}"
        )
        # Under this prefix, one statement of the account's log policy covers every such group.
        group = logs.LogGroup(
            scope,
            construct_id("AccessLogs", source.name),
            log_group_name=f"/aws/vendedlogs/routed/{api.api_id}",
            retention=logs.RetentionDays.THREE_MONTHS,
            removal_policy=build.removal_policy,
        )
        assert api.default_stage is not None
        stage: Any = api.default_stage.node.default_child
        fields = {name: f"$context.{name}" for name in (*_LOGGED, *_LOGGED_ERRORS)}
        stage.access_log_settings = stage.AccessLogSettingsProperty(
            destination_arn=group.log_group_arn, format=json.dumps(fields)
        )
        CfnOutput(scope, construct_id("Url", source.name), value=api.api_endpoint)
        return api

    def consume(self, build: FunctionBuild, consumer: Consumer) -> None:
        name, resource = consumer.source.name, build.resource(consumer.source)
        api_id, target = resource.arn, build.target.function_arn
        identifier = construct_id("Routes", resource.supplied_id or name)
        found = build.shared.node.try_find_child(identifier)
        table = found if isinstance(found, _RouteTable) else _RouteTable(build, identifier, resource)
        table.allow_origins(build.for_kinds["cors"], consumer.where)
        integration = gateway.CfnIntegration(
            build.scope,
            construct_id("Integration", name),
            api_id=api_id,
            integration_type="AWS_PROXY",
            integration_uri=target,
            payload_format_version="2.0",
        )
        permission = lambda_.CfnPermission(
            build.scope,
            construct_id("Permission", name),
            action="lambda:InvokeFunction",
            function_name=target,
            principal="apigateway.amazonaws.com",
            source_arn=build.stack.format_arn(service="execute-api", resource=f"{api_id}/*"),
        )
        integration.node.add_dependency(permission)
        given = build.for_kinds["http_authorizer"]
        if isinstance(given, Mapping) and (unknown := given.keys() - build.scope.apis.keys()):
            apis = quoted(build.scope.apis)
            raise SynthError(f"{consumer.where}: http_authorizer= names {quoted(unknown)}, but the APIs are {apis}.")
        authorizer = given.get(name) if isinstance(given, Mapping) else given
        if problems := [problem for route in consumer.routes for problem in table.add(route, integration, authorizer)]:
            raise SynthError(*dict.fromkeys(problems))
        build.triggers.append(integration)
        build.polled[name] = api_id
        build.alarms.for_api(consumer, metric_of("AWS/ApiGateway", "5xx", {"ApiId": api_id}))
        build.output(consumer, api=api_id)


class _RouteTable(Construct):
    """One API's routes in this stack. They belong to no function, so that moving one is an update and no conflict."""

    def __init__(self, build: FunctionBuild, identifier: str, resource: Resource) -> None:
        super().__init__(build.shared, identifier)
        self._resource, self._any_route = resource, _RouteOf(self, resource.construct)
        self._cors: dict[str, Any] | None = None
        self._claims: dict[str, RouteInfo] = {}
        self._bound: dict[int, gateway.HttpRouteAuthorizerConfig] = {}
        build.shared.late_checks.append(self._late_problems)

    def add(self, route: RouteInfo, integration: gateway.CfnIntegration, authorizer: Any) -> Iterator[str]:
        source = route.source
        assert isinstance(source, Http)
        prefix = f"{route.where}: {source.label}: "
        if (earlier := self._claims.setdefault(source.shape, route)) is not route:
            yield f"{prefix}{earlier.handler} at {earlier.where} claims it too. Remove one."
            return
        access = None if source.public else self._bind(authorizer, route.where) if authorizer else _IAM
        if access and access.authorization_type == "NONE":
            yield f"{prefix}http_authorizer= authorizes nothing, so every call would be refused. Write public=True."
        if access and source.scopes and access.authorization_type != "JWT":
            yield f"{prefix}it has scopes, which only a JWT authorizer gives. Pass one as http_authorizer=."
        made = gateway.CfnRoute(
            self,
            construct_id("Route", source.shape),
            api_id=self._resource.arn,
            route_key=str(route.key),
            target=f"integrations/{integration.ref}",
            authorization_type=access.authorization_type if access else "NONE",
            authorizer_id=access.authorizer_id if access else None,
            authorization_scopes=list(source.scopes) or (access and access.authorization_scopes) or None,
        )
        if source.public:
            nag.acknowledge(made, nag.PUBLIC_ROUTE)

    def allow_origins(self, given: Any, where: str) -> None:
        if given is None:
            return
        prefix = f'{where}: cors= for the API "{self._resource.source.name}"'
        settings = _cors_settings(given, prefix)
        if self._resource.supplied_id:
            raise SynthError(f"{prefix} has no effect, since it is supplied. Give that API cors_preflight=.")
        if self._cors not in (None, settings):
            raise SynthError(f"{prefix} differs from another function's. It is one API, so give both the same.")
        if settings["allow_credentials"] and "*" in (settings["allow_origins"] or ()):
            raise SynthError(f'{prefix} allows credentials from "*", which API Gateway refuses. Name the origins.')
        self._cors = settings
        self._resource.construct.node.default_child.cors_configuration = gateway.CfnApi.CorsProperty(**settings)

    def _bind(self, authorizer: Any, where: str) -> gateway.HttpRouteAuthorizerConfig:
        """CDK's authorizers make their resource on first use, for that API alone."""
        if id(authorizer) not in self._bound:
            try:
                config = authorizer.bind(route=self._any_route, scope=self)
            except RuntimeError as error:
                raise SynthError(
                    f"{where}: http_authorizer= cannot be used ({str(error).splitlines()[0]}). Give the functions of "
                    "one API the same object, and each API its own."
                ) from None
            home = vars(authorizer).setdefault("_routed_api", self._resource.identity)
            if config.authorizer_id and home != self._resource.identity:
                raise SynthError(
                    f"{where}: http_authorizer= belongs to another API already. Give each its own, as in "
                    f'http_authorizer={{"{self._resource.source.name}": authorizer}}.'
                )
            self._bound[id(authorizer)] = config
        return self._bound[id(authorizer)]

    def _late_problems(self) -> Iterator[str]:
        routes = (each for each in self._resource.construct.node.find_all() if isinstance(each, gateway.CfnRoute))
        theirs = [each.route_key.partition(" ") for each in routes if is_known(each.route_key)]
        for method, _, path in theirs:
            if ours := self._claims.get(Http(path, method=method).shape):
                yield f"{ours.where}: {ours.key}: the API has this route of its own already. Remove one."
        quota = int(self.node.try_get_context(ROUTE_QUOTA) or _USUAL_ROUTE_QUOTA)
        if (count := len(self._claims) + len(theirs)) > quota:
            yield (
                f'{self._resource.where}: the API "{self._resource.source.name}" has {count} routes, and its quota is '
                f'{quota}. Move some to another api=; or have AWS raise it, and set the context "{ROUTE_QUOTA}".'
            )
        if (count := len({each.authorizer_id for each in self._bound.values()} - {None})) > 10:
            yield f"{self._resource.where}: the API has {count} authorizers, and its quota is 10. Share them."


def _cors_settings(given: Any, prefix: str) -> dict[str, Any]:
    """A method may be a string, and a list a single value. Without methods, a preflight would allow none."""
    if isinstance(given, gateway.CorsPreflightOptions):
        given = {name: getattr(given, name) for name in _CORS}
    if not isinstance(given, Mapping):
        raise SynthError(f'{prefix} is {given!r}. Give options, such as {{"allow_origins": ["https://example.com"]}}.')
    if unknown := [name for name in given if name not in _CORS]:
        raise SynthError(f'{prefix} has no option "{unknown[0]}".{nearest(unknown[0], _CORS)}')
    age = age.to_seconds() if isinstance(age := given.get("max_age"), Duration) else age
    if age is not None and not (type(age) is int and -1 <= age <= 86_400):
        raise SynthError(f"{prefix} has max_age={age!r}. Give a Duration or whole seconds, up to a day.")
    if not isinstance(given.get("allow_credentials"), bool | None):
        raise SynthError(f"{prefix} takes True or False for allow_credentials.")
    settings: dict[str, Any] = {name: [each] if isinstance(each := given.get(name), str) else each for name in _CORS}
    methods = settings["allow_methods"] or _CORS_METHODS[:5]
    settings["allow_methods"] = [str(getattr(each, "name", each)).upper().replace("ANY", "*") for each in methods]
    if unknown := [each for each in settings["allow_methods"] if each not in _CORS_METHODS]:
        raise SynthError(f'{prefix} has no method "{unknown[0]}".{nearest(unknown[0], _CORS_METHODS)}')
    return settings | {"max_age": age}


@jsii.implements(gateway.IHttpRoute)
class _RouteOf(Construct):
    """All that an authorizer asks of a route."""

    def __init__(self, scope: Construct, api: Any) -> None:
        super().__init__(scope, "AnyRoute")
        self._api = api

    @property
    def http_api(self) -> Any:
        return self._api
