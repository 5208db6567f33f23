"""E-MSA and FastEMSA on the paper's convolutional network, on 1 and 2 ranks of one thread each, beside a cost model."""

import time
from statistics import median

import torch
import torch.distributed as dist
import torch.multiprocessing
from shared import FASHION, save

import pontryagin as pt
from pontryagin.data.images import read_idx_images
from pontryagin.report.text import median_and_range


def seconds_a_step(method, data, steps, seed):
    torch.manual_seed(seed)
    model = pt.resnet_conv(1, 10)
    run = pt.fit(model, data, "cross_entropy", optimizer=method, steps=steps, batch_size=100, seed=seed, progress=False)
    return (run.seconds - run.history["seconds"][0]) / (steps - 1)  # The first step measures what each stage costs.


def measure(rank, ranks, port, results):
    torch.set_num_threads(1)
    if ranks > 1:
        dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=ranks)
    images = read_idx_images(FASHION / "t10k-images-idx3-ubyte.gz")
    data = torch.tensor(images.pixels) / 255, torch.tensor(images.labels).long()
    lengths = {"emsa": 3, "fast-emsa": 40, "sgd": 10}
    found = {
        method: [seconds_a_step(method, data, steps, seed) for seed in range(3)] for method, steps in lengths.items()
    }
    if ranks > 1:
        weights, began = torch.zeros(sum(p.numel() for p in pt.resnet_conv(1, 10).parameters())), time.perf_counter()
        for _ in range(100):
            dist.all_reduce(weights)
        found["all-reduce"] = (time.perf_counter() - began) / 100
        dist.destroy_process_group()
    if not rank:
        results.put(found)


if __name__ == "__main__":
    queue = torch.multiprocessing.get_context("spawn").SimpleQueue()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    for ranks in (1, 2):
        torch.multiprocessing.spawn(measure, (ranks, store.port, queue), ranks)
    one, two = queue.get(), queue.get()
    sweep, traffic = median(one["sgd"]), two["all-reduce"]
    modelled = {
        "emsa": 2 * sweep + (median(one["emsa"]) - 2 * sweep) / 2 + traffic,
        "fast-emsa": sweep / 2 + median(one["fast-emsa"]) - sweep + traffic,
    }
    print(f"A sweep takes {sweep:.3g} s, and an all-reduce of the weights {traffic:.2g} s.")
    for method, seconds in modelled.items():
        gain = median_and_range([alone / shared for alone, shared in zip(one[method], two[method], strict=True)])
        print(f"{method}: {median(one[method]):.3g} s, {median(two[method]):.3g} s (model {seconds:.3g}); gain {gain}")
    save("ranks", {"one": one, "two": two, "modelled": modelled})
