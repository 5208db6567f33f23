"""A second device for a machine that has none. Importing this adds it to the process for good.

Its numbers lie on the CPU, but as on a real one they do not mix with the CPU's, and it has a generator of its own.
Like MPS, it has no float64.
"""

import torch
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten


class Backend(_DummyBackendModule):
    random_state = torch.zeros(16, dtype=torch.uint8)

    def get_rng_state(self, device=None):
        return self.random_state.clone()

    def set_rng_state(self, state, device=None):
        assert state.shape == self.random_state.shape
        self.random_state = state.clone()

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


_setup_privateuseone_for_python_backend("pretend", BACKEND := Backend())
DEVICE = torch.device("pretend", 0)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        if held.dtype in (torch.float64, torch.complex128):
            raise TypeError("This device has no float64.")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        self.held = held
        return self

    def __repr__(self):
        return f"Remote({self.held})"

    def tolist(self):
        return self.held.tolist()

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        return memo.setdefault(id(self), torch.nn.Parameter(twin) if isinstance(self, torch.nn.Parameter) else twin)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        given = [value for value in tree_flatten((arguments, keywords))[0] if isinstance(value, torch.Tensor)]
        mixes = function in (aten.copy_.default, aten.index.Tensor, aten.index_put_.default)
        if not mixes and any(tensor.is_cpu and tensor.ndim for tensor in given):
            raise RuntimeError(f"{function} expected all tensors to be on the same device.")
        return run_on_cpu(function, *arguments, **keywords or {})


def run_on_cpu(function, *arguments, **keywords):
    originals, leaves = {}, keywords.get("device") == torch.device("cpu")

    def unwrapped(value):
        if isinstance(value, torch.Tensor):
            originals[id(held := getattr(value, "held", value))] = value
            return held
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def wrapped(value):
        if not isinstance(value, torch.Tensor) or leaves:
            return value
        return originals[id(value)] if id(value) in originals else Remote(value)

    return tree_map(wrapped, function(*tree_map(unwrapped, arguments), **tree_map(unwrapped, keywords)))


def copy_from(source, target, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


KERNELS = torch.library.Library("aten", "IMPL")
KERNELS.impl("_copy_from", copy_from, "PrivateUse1")
for factory in (aten.empty.memory_format, aten.empty_strided.default):
    KERNELS.impl(factory, lambda *a, factory=factory, **k: run_on_cpu(factory, *a, **k), "PrivateUse1")
