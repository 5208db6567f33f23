"""Instruments for a trained or stalled network. Each leaves the model as it was."""

from pontryagin.analysis.blocks import find_blocks
from pontryagin.analysis.examination import examine
from pontryagin.analysis.gradient_check import check_gradients
from pontryagin.analysis.hessian import curvature
from pontryagin.analysis.paths import path_gradients
from pontryagin.analysis.shattering import gradient_correlation
from pontryagin.analysis.stage_health import stage_health
from pontryagin.analysis.surgery import lesion, reorder

__all__ = [
    "check_gradients",
    "curvature",
    "examine",
    "find_blocks",
    "gradient_correlation",
    "lesion",
    "path_gradients",
    "reorder",
    "stage_health",
]
