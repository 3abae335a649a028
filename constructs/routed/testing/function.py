"""One function under test: its real dispatcher, wired to the harness's stand-in for AWS."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from routed.offline import ACCOUNT, REGION
from routed.plan.describe import describe
from routed.plan.function import Schedules, plan_function
from routed.registry.errors import RegistryError
from routed.registry.event_registry import EventRegistry, Registry, as_registry
from routed.registry.module import registries_of
from routed.registry.sources import UNSCHEDULED
from routed.runtime.dispatcher import Dispatcher
from routed.runtime.wiring import Wiring
from routed.testing.errors import HarnessError
from routed.testing.modules import Modules

if TYPE_CHECKING:
    from routed.testing.cloud import Cloud


@dataclass(frozen=True)
class Context:
    """Lambda's. Virtual time stands still in a handler, so the time left never falls."""

    function_name: str
    aws_request_id: str
    timeout: int
    function_version: str = "$LATEST"
    memory_limit_in_mb: int = 512
    log_group_name: str = "harness"
    log_stream_name: str = "harness"

    @property
    def invoked_function_arn(self) -> str:
        return f"arn:aws:lambda:{REGION}:{ACCOUNT}:function:{self.function_name}"

    def get_remaining_time_in_millis(self) -> int:
        return self.timeout * 1000


class Function:
    def __init__(
        self,
        name: str,
        given: Path | Registry,
        include: Sequence[Path],
        environment: Mapping[str, str],
        schedules: Schedules,
        timeout: int,
    ) -> None:
        self.name, self._timeout = name, timeout
        self.registries: list[EventRegistry]
        if isinstance(given, Path):
            if not (given / "registry.py").is_file():
                raise HarnessError(f"{given} has no registry.py. Give a function's folder, or a registry.")
            self.modules = Modules(given, include, {"AWS_DEFAULT_REGION": REGION, **environment})
            with self.modules.active():
                self.registries = registries_of(import_module("registry"))
        else:
            self.modules, self.registries = Modules(None, (), environment), [as_registry(given)]

        manifest = describe(self.registries)
        # What waits for the construct's schedules= can still be fired by hand.
        waiting = {
            route.key: None
            for route in manifest.routes
            if route.key and (route.source == UNSCHEDULED or (route.source is None and route.takes_nothing))
        }
        keys = {route.key for route in manifest.routes}
        own = {key: expression for key, expression in schedules.items() if key in keys}
        epoch = datetime.fromtimestamp(0, UTC)
        self.plan = plan_function(name, manifest, where="Harness", schedules=waiting | own, timeout=timeout, now=epoch)
        if self.plan.problems:
            raise RegistryError("\n\n".join(self.plan.problems))

    def deploy(self, cloud: "Cloud", wiring: Wiring) -> None:
        self._cloud = cloud
        self.dispatcher = Dispatcher(*self.registries, report_batch_item_failures=True, wiring=wiring, aws=cloud.aws)

    def invoke(self, event: Any, hops: int = 0) -> tuple[Any, Exception | None]:
        """The response, or the function error. `hops` counts the publications that led to this event."""
        context = Context(self.name, self._cloud.clock.new_id(), self._timeout)
        with self._cloud.running(self, hops):
            noted = len(self._cloud.failures)
            try:
                return json.loads(json.dumps(self.dispatcher(event, context))), None
            except Exception as error:
                if len(self._cloud.failures) == noted:
                    raise  # Not the failure of a message, so no test means to allow it.
                return None, error
