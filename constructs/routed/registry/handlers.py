"""The one adapter: settles, at registration, how any shape of handler is called."""

import inspect
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from inspect import Parameter
from types import UnionType
from typing import Annotated, Any, ForwardRef, NamedTuple, Union, get_args, get_origin, get_type_hints

from routed.registry.batch import Batch
from routed.registry.delivery import Delivery, View
from routed.registry.errors import RegistryError

PAYLOAD, CONTEXT, DELIVERY = "payload", "context", "delivery"
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class BaseEventHandler(ABC):
    """An optional base for class handlers. Each message gets a new instance."""

    @abstractmethod
    def handle(self, *args: Any, **kwargs: Any) -> Any:
        """Take the payload and, in any order, `context`, a `Delivery` and provided services."""


class Named(NamedTuple):
    """One of several values that a message brings."""

    name: str


class Argument(NamedTuple):
    role: object
    """PAYLOAD, a Named, CONTEXT, DELIVERY, a View's class or the type of a service."""
    keyword: str | None
    """None when it is passed by position."""


class Handler(NamedTuple):
    name: str
    target: Callable[..., Any]
    """What to call; or, when `constructor` is set, the class whose new instance's `handle` to call."""
    constructor: tuple[Argument, ...] | None
    arguments: tuple[Argument, ...]
    annotation: Any
    """The payload parameter's annotation, or None. Of a `Batch`, that of its items."""
    is_async: bool
    takes_batch: bool
    inputs: tuple[Parameter, ...] = ()
    """Only on a source that names its inputs."""
    returns: Callable[[], Any] = lambda: Any
    """Gives the return annotation, which few routes need."""

    @property
    def every_argument(self) -> tuple[Argument, ...]:
        return *(self.constructor or ()), *self.arguments


def adapt(handler: Any, services: Container[object], *, has_model: bool, by_name: bool = False) -> Handler:
    """Work out a handler's shape, or raise RegistryError with the fix."""
    is_class = inspect.isclass(handler)
    function = handler if inspect.isroutine(handler) else getattr(handler, "handle", None if is_class else handler)
    name = name_of(handler)
    if function is None or not callable(function):
        raise RegistryError(f"{name} is no handler. Give a function, or a class or instance with a handle method.")
    if is_class and inspect.isabstract(handler):
        raise RegistryError(f"{name} is abstract. Implement {', '.join(sorted(handler.__abstractmethods__))}.")
    if is_generator(function):
        raise RegistryError(f"{name} is a generator, so calling it would run none of its body. Remove the yield.")

    takes_self = is_class and inspect.isfunction(inspect.getattr_static(handler, "handle"))
    parameters, returns = _signature(function, name)
    if takes_self and not parameters:
        raise RegistryError(f"{name}.handle takes no self. Write def handle(self, payload).")
    if takes_self and parameters[0].kind is not Parameter.VAR_POSITIONAL:
        parameters = parameters[1:]
    constructor = _constructor(handler, name, services) if is_class else None
    target = handler if is_class else function
    if by_name:
        named = [each for each in parameters if each.kind not in _VARIADIC]
        roles = {each.name: _role(each, services) or Named(each.name) for each in named}
        inputs = tuple(each for each in named if isinstance(roles[each.name], Named))
        return Handler(
            name, target, constructor, _arguments(named, roles), None, is_async(function), False, inputs, returns
        )
    arguments, annotation = _bind(name, parameters, services)
    takes_batch, annotation = unbatched(annotation)
    if isinstance(annotation, str):
        if not has_model or takes_batch:
            raise RegistryError(
                f"{name}: the annotation {annotation} cannot be resolved at run time. "
                "Import it at the top of the module, outside TYPE_CHECKING, or pass model=."
            )
        annotation = None
    return Handler(name, target, constructor, arguments, annotation, is_async(function), takes_batch, (), returns)


def unbatched(annotation: Any) -> tuple[bool, Any]:
    """Whether it is a `Batch`, and what one message holds."""
    if isinstance(annotation, str):
        return re.match(r"(\w+\.)*Batch\[", annotation) is not None, annotation
    inner = bare(annotation)
    return (True, next(iter(get_args(inner)), None)) if Batch in (inner, get_origin(inner)) else (False, annotation)


def factory_arguments(factory: Any, name: str, services: Container[object]) -> tuple[Argument, ...]:
    """For the parameters that have no default."""
    try:
        parameters, _ = _signature(factory, name)
    except RegistryError:  # A built-in, such as dict.
        return ()
    required = [each for each in parameters if each.kind not in _VARIADIC and each.default is each.empty]
    roles = {each.name: _role(each, services) for each in required}
    if unknown := [each for each, role in roles.items() if role is None]:
        raise RegistryError(
            f'{name} takes "{unknown[0]}", which nothing supplies. Annotate it with a type that was provided earlier, '
            "or give it a default."
        )
    return _arguments(required, roles)


def model_name(model: Any) -> str:
    return name_of(model) if isinstance(model, type) else re.sub(r"(?:\w+\.|<locals>\.)+", "", repr(model))


def name_of(thing: Any) -> str:
    if isinstance(thing, partial):
        return name_of(thing.func)
    name = getattr(thing, "__qualname__", None) or type(thing).__qualname__
    return str(name).rpartition("<locals>.")[2]


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def is_view(role: object) -> bool:
    return View in getattr(role, "__mro__", ())


def is_generator(function: Any) -> bool:
    """Also under a decorator, such as `contextmanager`."""
    layers = function, innermost(function)
    return any(inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each) for each in layers)


def innermost(function: Any) -> Any:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return innermost(function.func)
    return function if inspect.isroutine(function) else type(function).__call__


def _signature(function: Any, name: str) -> tuple[list[Parameter], Callable[[], Any]]:
    """The parameters, and a way to the return annotation. An annotation that cannot be resolved stays a string."""
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        options["annotation_format"] = Format.FORWARDREF
    try:
        signature = inspect.signature(function, **options)
    except ValueError:
        raise RegistryError(f"{name} has no signature to read. Wrap it in a function.") from None
    scope = getattr(innermost(function.__init__ if inspect.isclass(function) else function), "__globals__", {})
    parameters = [each.replace(annotation=_resolve(each.annotation, scope)) for each in signature.parameters.values()]
    returns = signature.return_annotation
    return parameters, lambda: Any if returns is signature.empty else _resolve(returns, scope)


def _resolve(annotation: Any, scope: dict[str, Any]) -> Any:
    if isinstance(annotation, type):
        return annotation

    def holder() -> None: ...

    holder.__annotations__ = {"it": annotation}
    try:
        return get_type_hints(holder, scope, include_extras=True)["it"]
    except (NameError, AttributeError):
        return annotation.__forward_arg__ if isinstance(annotation, ForwardRef) else str(annotation)


def bare(annotation: Any) -> Any:
    """Without `Annotated` and `| None`."""
    parts = [each for each in get_args(annotation) if each is not type(None)]
    wraps = get_origin(annotation) is Annotated or (get_origin(annotation) in (Union, UnionType) and len(parts) == 1)
    return bare(parts[0]) if wraps else annotation


def _role(parameter: Parameter, services: Container[object]) -> object:
    annotation = bare(parameter.annotation)
    if annotation is Delivery:
        return DELIVERY
    if is_view(annotation):
        return annotation
    with suppress(TypeError):  # An annotation need not be hashable.
        if annotation in services:
            return annotation
    if parameter.name == "context" or str(getattr(annotation, "__name__", annotation)).endswith("LambdaContext"):
        return CONTEXT
    return None


def _bind(name: str, parameters: list[Parameter], services: Container[object]) -> tuple[tuple[Argument, ...], Any]:
    named = [each for each in parameters if each.kind not in _VARIADIC]
    roles = {each.name: _role(each, services) for each in named}
    unclaimed = [each for each in named if roles[each.name] is None]
    # The payload is the likeliest of what is left: required before optional, annotated before bare.
    unclaimed.sort(key=lambda each: (each.default is not each.empty, each.annotation in (each.empty, Any)))
    payload = unclaimed[0] if unclaimed else None
    if payload:
        roles[payload.name] = PAYLOAD
    for each in unclaimed[1:]:
        is_bare = each.annotation in (each.empty, Any)
        if is_bare and (each.default is each.empty or each.default is None) and CONTEXT not in roles.values():
            roles[each.name] = CONTEXT
        elif each.default is each.empty:
            raise RegistryError(
                f'{name}: "{unclaimed[0].name}" and "{each.name}" cannot both be the payload. For a service, '
                "call provide(Type, factory) before registering; otherwise remove one or give it a default."
            )
    arguments = _arguments(named, roles)
    if not named and any(each.kind is Parameter.VAR_POSITIONAL for each in parameters):
        arguments = (Argument(PAYLOAD, None),)
    return arguments, None if payload is None or payload.annotation is payload.empty else payload.annotation


def _arguments(parameters: list[Parameter], roles: dict[str, object]) -> tuple[Argument, ...]:
    arguments, positional = [], True
    for each in parameters:
        positional = positional and roles[each.name] is not None and each.kind is not Parameter.KEYWORD_ONLY
        if roles[each.name] is not None:
            arguments.append(Argument(roles[each.name], None if positional else each.name))
    return tuple(arguments)


def _constructor(cls: Any, name: str, services: Container[object]) -> tuple[Argument, ...]:
    if cls.__init__ is object.__init__:
        return ()
    named = [each for each in _signature(cls.__init__, name)[0][1:] if each.kind not in _VARIADIC]
    roles = {each.name: _role(each, services) for each in named}
    for each in named:
        if roles[each.name] is None and each.default is each.empty:
            raise RegistryError(
                f'{name} is constructed for each message, and nothing supplies "{each.name}". '
                "Call provide(Type, factory) before registering, or register an instance."
            )
    return _arguments(named, roles)
