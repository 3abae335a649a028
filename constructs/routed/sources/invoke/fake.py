"""Direct invocations in the harness."""

import json
from typing import Any

from routed.registry.source import CALLERS_ALIAS
from routed.runtime.body.keys import with_key
from routed.testing.addressing import choose_recipient
from routed.testing.errors import HarnessError
from routed.testing.fakes import Fake, Send


class InvokeFake(Fake):
    def send(self, send: Send, payload: Any) -> Any:
        recipient, key = choose_recipient(send.recipients, payload, send.key)
        body = self.body(recipient.source, payload, key)
        try:
            request = json.loads(body)
        except ValueError:
            raise HarnessError("Lambda refuses a request that is not JSON.") from None
        if isinstance(request, dict):
            request = json.loads(with_key(body, recipient.source.layout.field, key))
        if self.cloud.is_throttling():
            raise HarnessError("Lambda is throttling, so the caller would get TooManyRequestsException.")
        return self.cloud.invoke(recipient.function, request, alias=CALLERS_ALIAS)[0]
