"""Run by `test_ranks` under torchrun: each rank saves the weights that it ends with."""

import math
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from problems import Wired, flat, mlp, regression, train
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import pontryagin as pt


def sharing(optimizer, **options):
    """Results that must not depend on the number of processes."""
    torch.manual_seed(0)
    model = pt.resnet_mlp(4, 1, 5, 5)
    run = pt.fit(model, regression(65), val=regression(seed=1), optimizer=optimizer, steps=12, **options)
    return torch.cat([flat(model), torch.tensor(run.history["loss"])])


def own_data_and_faults(rank):
    def forward(self, x):
        return self.net(x + self.side(x) if rank else x)

    torch.manual_seed(0)
    model = Wired(forward, side=nn.Linear(4, 4), net=nn.Sequential(mlp(outputs=8), nn.LayerNorm(8), nn.Linear(8, 1)))
    optimizer, wrapped = pt.FastEMSA(model), DistributedDataParallel(model, find_unused_parameters=True)
    x, y = regression(40 + 30 * rank, seed=rank)
    first = train(wrapped, optimizer, x, y, 2)[0]
    train(wrapped, optimizer, x * (math.nan if rank else 1), y, 1)
    train(wrapped, optimizer, x[: 1 if rank else None], y[: 1 if rank else None], 1)
    for _ in range(60):
        optimizer.zero_grad()
        with wrapped.no_sync():
            F.mse_loss(wrapped(x[:20]), y[:20]).backward()
        (loss := F.mse_loss(wrapped(x[20:]), y[20:])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    assert optimizer.skipped_steps == 1
    assert loss < first / 3
    return flat(model)


def constrained(rank):
    model = pt.constrain(mlp(), {"2": pt.Binary(), "4": pt.Ternary(0.7)})
    start = model[2].weight.sign()
    train(DistributedDataParallel(model), pt.FastEMSA(model), *regression(40 + 30 * rank, seed=rank), 60)
    assert not torch.equal(model[2].weight.sign(), start)
    return flat(model)


def weights_that_only_the_loss_uses():
    """One is the model's and one is not, and the input is in parts."""
    torch.manual_seed(0)
    model = Wired(lambda self, x: self.net(x["a"] + x["b"]), net=mlp(), gain=nn.Parameter(torch.ones(())))
    (x, y), offset = regression(65), nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([*model.parameters(), offset], 0.1)
    data = {"a": x, "b": x**2}, y
    pt.fit(model, data, lambda out, y: F.mse_loss(model.gain * out + offset, y), optimizer=optimizer, steps=5)
    return torch.cat([flat(model), offset.detach()[None]])


def refusal(action):
    try:
        action()
    except ValueError as error:
        return str(error)
    return "not refused"


if __name__ == "__main__":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.set_default_dtype(torch.float64)
    results = {"emsa": sharing("emsa"), "adam": sharing("adam")}
    rank = dist.get_rank()
    results["fast-emsa"], results["ddp"] = sharing("fast-emsa"), own_data_and_faults(rank)
    results["constrained"], results["in the loss"] = constrained(rank), weights_that_only_the_loss_uses()
    x = torch.arange(8.0)[:, None]
    seen = results["rows"] = []
    pt.fit(nn.Linear(1, 1), torch.utils.data.TensorDataset(x, x), lambda out, y: seen.append(y) or out.sum(), steps=1)
    results["uneven"] = pt.fit(nn.Linear(1, 1), [(x, x)] * (3 + rank), epochs=1).steps
    pt.fit(own := nn.Linear(1, 1), (x, x * (2 * rank - 1)), optimizer=pt.FastEMSA(own, 1, distributed=False), steps=200)
    results["alone"] = own.weight.item()
    results["unequal"] = refusal(lambda: train(model := mlp(), pt.EMSA(model), *regression(seed=rank), 1))
    results["fsdp"] = refusal(lambda: pt.FastEMSA(fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,)))))
    torch.save(results, f"{sys.argv[1]}/{rank}.pt")
