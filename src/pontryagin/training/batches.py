"""The batches of a run, from tensors, arrays, a Dataset or a DataLoader."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from pontryagin.control.tensors import Batch, as_tensor, placer


def default_batch_size(rows: int) -> int:
    return 128 if rows < 5000 else 512


class TensorBatches:
    """Shuffled anew each epoch, from the seed alone, so a run can take up at any step. Sizes differ by at most one."""

    def __init__(self, x: Any, y: Any, batch_size: int | None, seed: int) -> None:
        self.x, self.y, self._seed = as_tensor(x), as_tensor(y), seed
        if not self.x.ndim or not self.y.ndim or len(self.x) != len(self.y) or not len(self.x):
            raise ValueError(
                f"x and y need the same, non-zero number of rows: {tuple(self.x.shape)}, {tuple(self.y.shape)}."
            )
        for name, values in (("x", self.x), ("y", self.y)):
            if values.is_floating_point() and not all(end.isfinite() for end in values.aminmax()):
                raise ValueError(f"{name} holds NaN or infinite values. Fill them in, or drop those rows.")
        self.per_epoch: int | None = -(-len(self.x) // (batch_size or default_batch_size(len(self.x))))

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for values in (self.x, self.y):
            digest.update(values.contiguous().view(-1).view(torch.uint8).cpu().numpy().data)
        return f"{digest.hexdigest()}-{self._seed}-{self.per_epoch}"

    def once(self) -> Iterator[Batch]:
        assert self.per_epoch
        return zip(self.x.tensor_split(self.per_epoch), self.y.tensor_split(self.per_epoch), strict=True)

    def from_step(self, step: int) -> Iterator[Batch]:
        assert self.per_epoch
        if self.per_epoch == 1:
            yield from itertools.repeat((self.x, self.y))
        first, skipped = divmod(step, self.per_epoch)
        for epoch in itertools.count(first):
            order = torch.from_numpy(np.random.default_rng([self._seed, epoch]).permutation(len(self.x)))
            for rows in order.tensor_split(self.per_epoch)[skipped if epoch == first else 0 :]:
                yield self.x.index_select(0, rows.to(self.x.device)), self.y.index_select(0, rows.to(self.y.device))


class LoaderBatches:
    def __init__(self, loader: Iterable[Batch]) -> None:
        if isinstance(loader, Iterator):
            raise ValueError(
                "The batches are read once for each epoch, so give a DataLoader or a list, not an iterator."
            )
        self._loader = loader
        source = loader.dataset if isinstance(loader, DataLoader) else loader
        self.per_epoch = len(loader) if isinstance(source, Sized) and isinstance(loader, Sized) else None

    def once(self) -> Iterator[Batch]:
        return iter(self._loader)

    def from_step(self, step: int) -> Iterator[Batch]:
        for epoch in itertools.count():
            if hasattr(sampler := getattr(self._loader, "sampler", None), "set_epoch"):
                sampler.set_epoch(epoch)  # type: ignore[union-attr]
            batches = iter(self._loader)
            if (first := next(batches, None)) is None:
                raise ValueError("The data gave no batches.")
            yield first
            yield from batches


Batches = TensorBatches | LoaderBatches


def as_batches(data: Any, batch_size: int | None, seed: int) -> Batches:
    if isinstance(data, Dataset):
        size = batch_size or default_batch_size(len(data) if isinstance(data, Sized) else 0)
        shuffle, generator = not isinstance(data, IterableDataset), torch.Generator().manual_seed(seed)
        return LoaderBatches(DataLoader(data, size, shuffle=shuffle, generator=generator))
    if isinstance(data, tuple | list) and len(data) == 2 and (isinstance(data, tuple) or hasattr(data[0], "shape")):
        return TensorBatches(data[0], data[1], batch_size, seed)
    if hasattr(data, "shape") or not isinstance(data, Iterable):
        raise TypeError("Give the data as a pair (x, y) of tensors or arrays, a Dataset or a DataLoader.")
    return LoaderBatches(data)


@torch.no_grad()
def mean_over(model: nn.Module, batches: Batches, measure: Callable[[Tensor, Tensor], Any]) -> float:
    """The mean of `measure(output, target)` over all rows."""
    total, rows, place = 0.0, 0, placer(model)
    for x, y in map(place, batches.once()):
        total, rows = total + float(measure(model(x), y)) * len(y), rows + len(y)
    if not rows:
        raise ValueError("The validation data gave no batches.")
    return total / rows
