"""The harness's errors."""

from routed.registry.errors import RoutedError


class HarnessError(RoutedError, ValueError):
    """The test asked for something that the functions do not have, or set off an endless loop."""


class DeadLettered(RoutedError, AssertionError):
    """A message was rejected, in a test that does not allow failures."""
