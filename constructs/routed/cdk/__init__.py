"""The CDK construct."""

from routed.cdk.function import RoutedFunction
from routed.plan.errors import SynthError
from routed.plan.options import SourceOptions

__all__ = ["RoutedFunction", "SourceOptions", "SynthError"]
