"""Train neural networks as optimal control problems."""

import importlib
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from pontryagin.compression.constrain import constrain
from pontryagin.control.trajectory import Trajectory, trajectory
from pontryagin.maximisers.sets import Binary, Box, Integer, Sparse, Ternary, WeightSet
from pontryagin.models.initialise import initialise
from pontryagin.models.packed import load_packed, save_packed
from pontryagin.models.perceptron import Perceptron
from pontryagin.models.residual import Residual, resnet_conv, resnet_mlp
from pontryagin.optim.coupled_emsa import CoupledEMSA
from pontryagin.optim.fast_emsa import FastEMSA
from pontryagin.optim.gradient_msa import GradientMSA, MomentumRamp
from pontryagin.optim.msa import EMSA, MSA
from pontryagin.training.fit import fit
from pontryagin.training.from_deepxde import from_deepxde
from pontryagin.training.run import Run
from pontryagin.training.solution import Solution
from pontryagin.training.solve import solve

if TYPE_CHECKING:
    from pontryagin import analysis
    from pontryagin.comparison.side_by_side import compare
    from pontryagin.report.inspection import inspect
    from pontryagin.tabular.run_folder import load_run

__version__ = version("pontryagin")
__all__ = [
    "EMSA",
    "MSA",
    "Binary",
    "Box",
    "CoupledEMSA",
    "FastEMSA",
    "GradientMSA",
    "Integer",
    "MomentumRamp",
    "Perceptron",
    "Residual",
    "Run",
    "Solution",
    "Sparse",
    "Ternary",
    "Trajectory",
    "WeightSet",
    "analysis",
    "compare",
    "constrain",
    "fit",
    "from_deepxde",
    "initialise",
    "inspect",
    "load_packed",
    "load_run",
    "resnet_conv",
    "resnet_mlp",
    "save_packed",
    "solve",
    "trajectory",
]

# These need table, plotting or scientific libraries, which a program that only trains should not wait for.
_ON_DEMAND = {"compare": "comparison.side_by_side", "inspect": "report.inspection", "load_run": "tabular.run_folder"}


def __getattr__(name: str) -> Any:
    if name == "analysis":
        return importlib.import_module("pontryagin.analysis")
    if name in _ON_DEMAND:
        return getattr(importlib.import_module(f"pontryagin.{_ON_DEMAND[name]}"), name)
    raise AttributeError(f"module 'pontryagin' has no attribute {name!r}")
