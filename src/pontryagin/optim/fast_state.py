"""FastEMSA's saved state: where the run's progress is kept, and how older formats become today's."""

import copy
from math import prod
from typing import Any

import torch
from torch import Tensor

from pontryagin.control.layers import as_real, working_dtype
from pontryagin.optim.closed_form_state import fitted_layout
from pontryagin.optim.confined import new_confined_state
from pontryagin.optim.rule import FOLDED_BIAS, State
from pontryagin.optim.saved import KEY, progress_of
from pontryagin.optim.step_control import Control

VERSION = 6
_CAUTION = 0.5
_SHAPED_BY_ROWS = "shaped_by_rows"


def _bundled(state: State) -> State:
    """`torch.distributed.checkpoint` loads into the state of a step with no rows, and takes only a tuple as it is."""
    if "momentum" not in state:
        return state
    names = [name for name in state if name == "momentum" or name.startswith(("input_", "costate_"))]
    # A view would take the whole of its stack into each tuple's file.
    own = {n: state[n].clone() if state[n].nbytes < state[n].untyped_storage().nbytes() else state[n] for n in names}
    return {name: value for name, value in state.items() if name not in own} | {_SHAPED_BY_ROWS: (own,)}


def _unbundled(state: State) -> State:
    (own,) = state.get(_SHAPED_BY_ROWS, ({},))
    return {name: value for name, value in state.items() if name != _SHAPED_BY_ROWS} | own


def as_saved(saved: dict[str, Any], progress: dict[str, Any]) -> dict[str, Any]:
    """The progress goes in the first group, since `torch.distributed.checkpoint` keeps only groups and states."""
    first, *others = saved["param_groups"]
    groups = [first | {KEY: {"version": VERSION, "method": "FastEMSA", **progress}}, *others]
    return saved | {"param_groups": groups, "state": {n: _bundled(state) for n, state in saved["state"].items()}}


def saved_progress(saved: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The run's progress, and the rest of the `state_dict`, both in today's format."""
    first, *others = saved["param_groups"]
    progress = copy.deepcopy(progress_of(saved if KEY in saved else first, "FastEMSA", VERSION))
    saved = saved | {"param_groups": [{name: value for name, value in first.items() if name != KEY}, *others]}
    saved["state"] = {number: _unbundled(state) for number, state in saved["state"].items()}
    if progress["version"] == 1:
        pace = progress.pop("pace")
        pace["progress"] = pace.pop("damping")
        pace["trust"] *= _CAUTION  # Version 1 took shorter steps in places. Trust regrows.
        progress["control"] = pace | {"from_rows": bool(pace["energies"])}
        saved["state"] = {number: _from_version_1(state) for number, state in saved["state"].items()}
    if progress["version"] < 3:
        progress["last_layer"] = None  # Fewer kinds of layer were numbered. The next sampling finds it.
        saved["state"] = {number: _from_version_2(state) for number, state in saved["state"].items()}
    if progress["version"] < 5:
        saved["state"] = {number: _confined_from_version_4(state) for number, state in saved["state"].items()}
        progress["pool"] = None
    if progress["version"] < 6:
        saved["state"] = {number: _from_version_5(state) for number, state in saved["state"].items()}
    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in progress["control"].items()
    }
    return progress | {"control": Control(**fields)}, saved


def check_same_place(saved: dict[str, Any], own: dict[str, Any]) -> None:
    """Under FSDP, a rank's state holds only the parameters that it owns."""
    shards = saved.get("shards"), own.get("shards")
    then, now = ("rank {} of {} under FSDP".format(*it["place"]) if it else "a whole model" for it in shards)
    if then != now:
        raise ValueError(f"This state is that of {then}, not of {now}. Under FSDP, each rank saves and loads its own.")


def _from_version_1(state: State) -> State:
    if "momentum" not in state:
        return state
    return state | {"feedings": 0, "gain": torch.zeros_like(state["reach"]), "scale": torch.ones_like(state["reach"])}


def _from_version_2(state: State) -> State:
    return state | {"pace": 1.0, "slope_size": torch.zeros_like(state["reach"])} if "momentum" in state else state


def _confined_from_version_4(state: State) -> State:
    """Its slope was spent by another rule. The weights hold the progress, and the inputs' size sets the next steps."""
    if "slope" not in state:
        return state
    new = new_confined_state(state["slope"].shape, state["slope"].device, state.get("pace", 1.0))
    new["input_moment"] *= state["inputs"].diagonal(dim1=1, dim2=2).mean()
    return new


def _from_version_5(state: State) -> State:
    if "momentum" not in state:
        return state
    return state | {"interval": 1, "rest": 0, "first_norm": torch.zeros_like(state["reach"])}


def _fits(state: State, parameter: Tensor) -> bool:
    if state.keys() == FOLDED_BIAS.keys():
        return True
    if "mean" in state:
        return state["mean"].shape[: parameter.ndim] == parameter.shape
    if "slope" in state:
        return state["slope"].numel() == parameter.numel()
    shape, groups = as_real(parameter.detach()).shape, len(state["momentum"])
    cuts = [(prod(shape[:axes]) // groups, prod(shape[axes:])) for axes in (1, 2)]
    return any(fitted_layout(state, *cut) for cut in (*cuts, cuts[0][::-1]))


def fitted_state(state: State, parameter: Tensor) -> State:
    """A copy of a parameter's saved state, on its device and in its working precision."""
    if not (torch.nn.parameter.is_lazy(parameter) or _fits(state, parameter)):
        raise ValueError(f"This state is another model's: it does not fit a parameter of {tuple(parameter.shape)}.")
    dtype = working_dtype(parameter).to_real()
    return {k: v.to(parameter.device, dtype, copy=True) if torch.is_tensor(v) else v for k, v in state.items()}
