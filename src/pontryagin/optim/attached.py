"""An optimizer with hooks on its model, which a copy or a pickle has to put there anew."""

from typing import Any, ClassVar

import torch


class AttachedOptimizer(torch.optim.Optimizer):
    _CARRIED: ClassVar[tuple[str, ...]]  # The attributes that `_attach` needs

    def _attach(self) -> None:
        """Hook the model, and start all progress afresh."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        carried = {name: getattr(self, name) for name in self._CARRIED}
        return {**super().__getstate__(), **carried, "_unloaded": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A model that owns its optimizer is not whole yet; then the first use attaches instead.
        if "_unloaded" in state and "_modules" in vars(state["_model"]):
            self._resume()

    def _resume(self) -> None:
        saved = vars(self).pop("_unloaded")
        self._attach()
        groups = zip(saved["param_groups"], super().state_dict()["param_groups"], strict=True)
        self.load_state_dict(saved | {"param_groups": [then | now for then, now in groups]})

    def __getattr__(self, name: str) -> Any:
        if "_unloaded" not in vars(self) or name.startswith(("__", "_optimizer")):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        self._resume()
        return getattr(self, name)
