"""PaddlePaddle's `paddle.amp.debugging`, with the same names and arguments, for torch."""

from amp_guard.debugging._checker import (
    check_layer_numerics,
    disable_tensor_checker,
    enable_tensor_checker,
)
from amp_guard.debugging._config import DebugMode, TensorCheckerConfig
from amp_guard.debugging._functions import check_numerics, compare_accuracy
from amp_guard.debugging._operator_stats import (
    collect_operator_stats,
    disable_operator_stats_collection,
    enable_operator_stats_collection,
)

__all__ = [
    "DebugMode",
    "TensorCheckerConfig",
    "check_layer_numerics",
    "check_numerics",
    "collect_operator_stats",
    "compare_accuracy",
    "disable_operator_stats_collection",
    "disable_tensor_checker",
    "enable_operator_stats_collection",
    "enable_tensor_checker",
]
