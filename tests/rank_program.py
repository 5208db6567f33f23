"""Run by `test_ranks` under torchrun: each rank saves the weights that it ends with."""

import io
import math
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from problems import Wired, flat, mlp, noisy_batches, noisy_classifier, regression, train, train_on
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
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


def pooled(rank):
    """Each rank has batches of its own, and of its own size."""
    model = noisy_classifier()
    optimizer = pt.FastEMSA(model)
    train_on(DistributedDataParallel(model), optimizer, noisy_batches(150, 8 + 4 * rank, seed=rank))
    assert optimizer.diagnostics["batches"] > 1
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


def language_model():
    """A tied head, attention's bare projections, and sizes that two ranks cannot halve."""
    torch.manual_seed(0)
    table, block = nn.Embedding(11, 6), nn.TransformerEncoderLayer(6, 2, 9, 0.0, batch_first=True)
    model = nn.Sequential(table, block, nn.LayerNorm(6), nn.Linear(6, 11, bias=False))
    model[3].weight = table.weight
    block.self_attn.in_proj_bias.requires_grad_(False)  # The keys' part has no gradient but rounding's.
    x = torch.randint(11, (16, 5))
    return model, [block], x, F.one_hot(x.roll(1, 1), 11).double()


def dense(model):
    return model, [layer for layer in model[:-1] if isinstance(layer, nn.Linear)], *regression(64)


def trained_before():
    model = mlp(width=128)[:3].append(nn.Linear(128, 1))
    model[2].weight.data += torch.randn(128) / 20
    return dense(model)


def renewed_seldom():
    """Wide, trained layers, whose factors sit out most samplings."""
    model = mlp(width=330)[:5].append(nn.Linear(330, 1))
    for layer in model[2:5:2]:
        layer.weight.data += torch.randn(330) / 20
    return *dense(model)[:2], *regression(512)


def with_factors_at_rest(rank):
    """The second rank has no rows for one of the wide layers."""
    net, _, x, y = renewed_seldom()
    model = Wired(lambda self, x: (self.net[:2] + self.net[4:] if rank else self.net)(x), net=net)
    optimizer = pt.FastEMSA(model)
    train(DistributedDataParallel(model, find_unused_parameters=True), optimizer, x, y, 8)
    assert "at 1 sampling in" in str(optimizer.plan())
    return flat(model)


def trained_but_at_rest():
    """Only unused weights say that the model is trained, and frozen ones would outvote them."""
    torch.manual_seed(0)
    parts = {name: nn.Linear(128, 128, bias=False) for name in ("unused", "frozen")}
    model = Wired(lambda self, x: self.net(x), net=mlp(width=15), **parts)
    model.unused.weight.data = torch.randn(128, 128) + torch.randn(128)
    model.frozen.requires_grad_(False)
    return model, [], *regression(64)


def tables_alone():
    """No rows, and a last matrix that is no head."""
    torch.manual_seed(0)
    model = Wired(lambda self, x: self.a(x) * self.b(x), a=nn.Embedding(7, 3), b=nn.Embedding(7, 3))
    return model, [], torch.randint(7, (32,)), torch.randn(32, 3)


SHARDED = {
    "rows": lambda: dense(mlp(width=15)),
    "gradients": lambda: dense(mlp(width=15)),
    "attention": language_model,
    "trained before": trained_before,
    "renewed seldom": renewed_seldom,
    "trained but at rest": trained_but_at_rest,
    "tables alone": tables_alone,
    "an idle rank": lambda: dense(mlp()[:0].append(nn.Linear(4, 1))),
}


def in_shards(case, mesh=None):
    """With no mesh, one process takes the whole batch, and its run is unbroken."""
    model, blocks, x, y = SHARDED[case]()
    if mesh:
        x, y = (part.chunk(2)[dist.get_rank()] for part in (x, y))
        for block in (*blocks, model):
            fully_shard(block, mesh=mesh)

    def build():
        return pt.FastEMSA(model.parameters() if case == "gradients" else model, weight_decay=0.1)

    optimizer = build()
    for step in range(20):
        optimizer.zero_grad()
        for half in zip(x.chunk(2), y.chunk(2), strict=True) if step == 2 else [(x, y)]:
            (F.mse_loss(model(half[0]), half[1]) * (math.nan if step == 5 else 1)).backward()
        for gradient in (p.grad for p in model.parameters() if p.grad is not None):
            gradient.mul_(1 / (1 + step % 3))  # As clipping would
        optimizer.step()
        if mesh and step == 14:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer = build()
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert optimizer.skipped_steps == 1
    return {
        "weights": torch.cat([(p.full_tensor() if mesh else p).detach().flatten() for p in model.parameters()]),
        "held": list(optimizer.state_dict()["state"]),
        "rules": [entry.rule for entry in optimizer.plan()],
    }


def refused_under_fsdp(mesh):
    """Each message, by words that it must hold."""
    model, early = mlp(), mlp()
    built_early = pt.FastEMSA(early)
    fully_shard(model, mesh=mesh), fully_shard(early, mesh=mesh), fully_shard((part := mlp())[0], mesh=mesh)
    square = init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicas", "shards"))
    other = pt.FastEMSA(model).state_dict()
    other["param_groups"][0]["pontryagin"]["shards"]["place"] = [0, 4]
    actions = {
        "EMSA needs whole": lambda: pt.EMSA(model),
        "fit needs whole": lambda: pt.fit(model, regression(), steps=1),
        "after fully_shard": built_early.step,
        "every parameter": lambda: pt.FastEMSA(part),
        "one dimension": lambda: pt.FastEMSA(fully_shard(mlp(), mesh=square)),
        "their sets": lambda: pt.FastEMSA(fully_shard(pt.constrain(mlp(), {"2": pt.Binary()}), mesh=mesh)),
        "rank 0 of 4": lambda: pt.FastEMSA(model).load_state_dict(other),
        "not of a whole model": lambda: pt.FastEMSA(mlp()).load_state_dict(other),
    }
    return {words: refusal(action) for words, action in actions.items()}


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    results = {"emsa": sharing("emsa"), "adam": sharing("adam")}
    rank = dist.get_rank()
    results["fast-emsa"], results["ddp"] = sharing("fast-emsa"), own_data_and_faults(rank)
    results["pooled"], results["resting"] = pooled(rank), with_factors_at_rest(rank)
    results["constrained"], results["in the loss"] = constrained(rank), weights_that_only_the_loss_uses()
    x = torch.arange(8.0)[:, None]
    seen = results["rows"] = []
    pt.fit(nn.Linear(1, 1), torch.utils.data.TensorDataset(x, x), lambda out, y: seen.append(y) or out.sum(), steps=1)
    results["uneven"] = pt.fit(nn.Linear(1, 1), [(x, x)] * (3 + rank), epochs=1).steps
    pt.fit(own := nn.Linear(1, 1), (x, x * (2 * rank - 1)), optimizer=pt.FastEMSA(own, 1, distributed=False), steps=200)
    results["alone"] = own.weight.item()
    results["unequal"] = refusal(lambda: train(model := mlp(), pt.EMSA(model), *regression(seed=rank), 1))
    mesh = init_device_mesh("cpu", (2,))
    results["fsdp"] = {case: in_shards(case, mesh) for case in SHARDED}
    results["not under fsdp"] = refused_under_fsdp(mesh)
    torch.save(results, f"{sys.argv[1]}/{rank}.pt")
