"""Which modules of a model are the stages of its dynamical system."""

from collections.abc import Iterable

from torch import nn

Stages = Iterable[nn.Module | str] | None


def find_stages(model: nn.Module, stages: Stages) -> list[nn.Module]:
    """The modules listed, as objects or by name, or else the children of an `nn.Sequential`."""
    if stages is None:
        if not isinstance(model, nn.Sequential):
            raise ValueError(
                f"{type(model).__name__} is not an nn.Sequential, so list its stages: stages=[model.first, ...]. "
                "Each maps one tensor to one tensor."
            )
        return list(model)
    named = dict(model.named_modules(remove_duplicate=False))
    listed, inside = list(stages), set(named.values())
    for stage in listed:
        if stage not in (named if isinstance(stage, str) else inside):
            raise ValueError(f"The stage {stage!r} is not a module of the model.")
    if not listed:
        raise ValueError("The list of stages is empty.")
    return [named[stage] if isinstance(stage, str) else stage for stage in listed]


def names_of(model: nn.Module, modules: Iterable[nn.Module]) -> list[str]:
    names = {module: name for name, module in model.named_modules()}
    return [names[module] for module in modules]
