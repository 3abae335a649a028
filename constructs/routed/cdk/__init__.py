"""The CDK construct."""

from routed.cdk.function import RoutedFunction
from routed.plan.errors import SynthError

__all__ = ["RoutedFunction", "SynthError"]
