"""One rank of a job that shards weights in many ways and writes down their sketches: RANK RANKS FOLDER."""

import itertools
import json
import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn

from prefix_ledger.client.sketch import encode, local_sketch, sketch_weights

# Few of them divide evenly, the first leaves a rank with nothing, and some are longer than a tile.
SHAPES = [(1,), (201,), (1, 301), (40_001,), (7, 5), (3, 40_001), (5, 7, 3, 3), (3, 31, 101)]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(37, 9), nn.LayerNorm(9), nn.Linear(9, 14), nn.Tanh(), nn.Linear(14, 37))


def train(model, rate):
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=0)
    model(torch.arange(37)).square().mean().backward()
    optimizer.step()
    return model


def cases(ranks):
    """Gives each case's name, its sharded weights, and the same weights in one piece."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    line = init_device_mesh("cpu", (ranks,))
    grid = init_device_mesh("cpu", (ranks // 2, 2), mesh_dim_names=("data", "tensor"))

    model, rounded = network(), MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    fully_shard(model[2], mesh=line, mp_policy=rounded)
    fully_shard(model, mesh=line, mp_policy=rounded)
    yield "fsdp", model, network()
    with torch.no_grad():
        model(torch.arange(5))
    yield "fsdp after generating", model, network()
    model.reshard()
    train(model, 1e-3)
    yield "fsdp after a step", model, {name: value.full_tensor() for name, value in model.named_parameters()}
    yield "hybrid fsdp", fully_shard(network(), mesh=grid), network()

    model = parallelize_module(network(), grid["tensor"], {"2": ColwiseParallel(), "4": RowwiseParallel()})
    yield "tensor parallel", model, network()
    yield "tensor parallel under fsdp", fully_shard(model, mesh=grid["data"]), network()
    yield "ddp", nn.parallel.DistributedDataParallel(network()), network()

    for shape in SHAPES:
        tensor = torch.randn(shape)
        for placements in itertools.product([Replicate(), *map(Shard, range(len(shape)))], repeat=2):
            yield f"{shape} {placements}", distribute_tensor(tensor, grid, placements, src_data_rank=None), tensor


def main(rank, ranks, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=ranks)
    report = {}
    for name, sharded, unsharded in cases(ranks):
        # The ranks take turns, so a collective in here would never finish.
        for turn in range(ranks):
            if turn == rank:
                report[name] = {"local": encode(local_sketch(sharded)), "unsharded": encode(local_sketch(unsharded))}
            distributed.barrier()
        report[name]["whole"] = encode(sketch_weights(sharded))
    (folder / f"{rank}.json").write_text(json.dumps(report))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
