"""The one seam through which the runtime reaches AWS. The test harness replaces it."""

import threading
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from routed.runtime.invocation import Invocation


class Aws:
    def __init__(self) -> None:
        self._session: Any = None
        self._clients: dict[tuple[str, str | None], Any] = {}
        self._lock = threading.Lock()
        self.redrive_policies: dict[str, Any] = {}
        """By queue ARN, read on first need."""

    def call(self, service: str, operation: str, params: dict[str, Any], region: str | None, seconds: float) -> Any:
        """Make one call, or raise TimeoutError after `seconds`.

        botocore's time-outs apply to each socket operation of each try, so only a thread bounds the whole. An
        abandoned call may still succeed, which makes a duplicate and never a loss.
        """
        from concurrent.futures import Future

        outcome: Future[Any] = Future()

        def work() -> None:
            try:
                outcome.set_result(getattr(self.client(service, region), operation)(**params))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return outcome.result(seconds)

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)

    def record(self, invocation: "Invocation") -> None:
        """Publish an invocation's failures and timings."""
        from routed.runtime.metrics import lines

        for line in lines(invocation):
            print(line, flush=True)

    def client(self, service: str, region: str | None = None) -> Any:
        with self._lock:
            if (service, region) not in self._clients:
                import boto3
                from botocore.config import Config

                self._session = self._session or boto3.Session()
                config = Config(
                    connect_timeout=2, read_timeout=8, retries={"mode": "standard"}, max_pool_connections=50
                )
                self._clients[service, region] = self._session.client(service, region_name=region, config=config)
            return self._clients[service, region]


def error_code(error: BaseException) -> str:
    """What went wrong with a call, without AWS's message, which can quote the request."""
    response = getattr(error, "response", None)
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    return str(code or type(error).__name__)
