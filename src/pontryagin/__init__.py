"""Train neural networks as optimal control problems."""

import importlib
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from pontryagin.control.trajectory import Trajectory, trajectory
from pontryagin.models.initialise import initialise
from pontryagin.models.perceptron import Perceptron
from pontryagin.models.residual import Residual, resnet_conv, resnet_mlp
from pontryagin.optim.fast_emsa import FastEMSA
from pontryagin.optim.gradient_msa import GradientMSA, MomentumRamp
from pontryagin.optim.msa import EMSA, MSA
from pontryagin.training.fit import fit
from pontryagin.training.run import Run
