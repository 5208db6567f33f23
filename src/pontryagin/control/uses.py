"""The uses of weights in a graph of autograd, those made by `create_graph` passes too."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge

# For each kind of product, the attributes under which autograd saves its two operands.
_OPERANDS = {"AddmmBackward0": ("_saved_mat1", "_saved_mat2"), "MmBackward0": ("_saved_self", "_saved_mat2")}
# For each kind of sum, how many of its first inputs may be a bias.
_ADDENDS = {"AddmmBackward0": 1, "AddBackward0": 2}


class Use(NamedTuple):
    """A product of a weight with rows of states, or the addition of a bias. The costate is the gradient at `output`."""

    parameter: Tensor
    output: GradientEdge
    states: Tensor | None = None  # (rows, inputs); None for a bias
    outputs_first: bool = True  # Whether the weight is stored as (outputs, inputs), as in `nn.Linear`
    rows_first: bool = True  # Whether the product is laid out as (rows, outputs)
    part_from: int | None = None  # If the weight was split along its first axis, where this part of it starts

    def costates(self, gradient: Tensor | None) -> Tensor | None:
        """The gradient at `output` as (rows, outputs), or None if it has no such rows."""
        if gradient is None:
            return None
        if self.states is not None:
            return gradient if self.rows_first else gradient.T
        return gradient.reshape(-1, len(self.parameter)) if gradient.shape[-1:] == self.parameter.shape else None


def walk(nodes: Iterable[Any], enter: Callable[[Any], bool]) -> None:
    """Show `enter` each node, and those behind it if it says so. Leaves, which outlive the graph, are left out."""
    waiting = list(nodes)
    while waiting:
        if (node := waiting.pop()) is not None and (inputs := node.next_functions) and enter(node):
            waiting += [source for source, _ in inputs]


def _leaf(node: Any, output: int) -> tuple[Tensor | None, bool, int | None]:
    """The tensor behind transposes, autocast's copy and a split; whether it arrives transposed; and `part_from`."""
    transposed, part_from = False, None
    while type(node).__name__ in ("TBackward0", "PermuteBackward0"):
        (node, output), transposed = node.next_functions[0], not transposed
    if type(node).__name__ == "ToCopyBackward0":
        node, output = node.next_functions[0]
    if (kind := type(node).__name__) in ("SplitBackward0", "SplitWithSizesBackward0") and node._saved_dim == 0:
        even = kind == "SplitBackward0"
        part_from = node._saved_split_size * output if even else sum(node._saved_split_sizes[:output])
        node = node.next_functions[0][0]
    return getattr(node, "variable", None), transposed, part_from


def products_at(node: Any, weights: Container[Tensor], unpack: bool) -> Iterator[Use]:
    """To `unpack` states that activation checkpointing has packed runs their whole segment again."""
    for on_right, other in zip((True, False), _OPERANDS.get(type(node).__name__, ()), strict=False):
        weight, transposed, part_from = _leaf(*node.next_functions[-1 if on_right else -2])
        if weight is None or weight not in weights or (not unpack and getattr(node, f"_raw{other}").unpack_hook):
            continue
        if (states := getattr(node, other) if unpack else getattr(node, f"_raw{other}").data) is not None:
            states = states.detach() if on_right else states.detach().t()
            yield Use(weight, GradientEdge(node, 0), states, transposed == on_right, on_right, part_from)


def find_uses(output: Tensor, parameters: Collection[Tensor]) -> list[Use]:
    """The uses that this module can read. There may be others, so check whatever is built from them."""
    wanted, seen, uses = set(parameters), set(), []

    def enter(node: Any) -> bool:
        if node in seen:
            return False
        seen.add(node)
        for source, _ in node.next_functions[: _ADDENDS.get(type(node).__name__, 0)]:
            if (bias := getattr(source, "variable", None)) in wanted and bias.ndim == 1:
                uses.append(Use(bias, GradientEdge(node, 0)))
        uses.extend(filter(_is_whole_and_uncast, products_at(node, wanted, unpack=True)))
        return True

    walk([output.grad_fn], enter)
    return uses


def _is_whole_and_uncast(use: Any) -> bool:
    uncast = (use.states.dtype, use.states.device) == (use.parameter.dtype, use.parameter.device)
    return uncast and use.part_from is None
