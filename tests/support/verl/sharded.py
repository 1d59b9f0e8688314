"""One of two ranks that shard a model with torch's real FSDP, and write down their sketches: RANK FOLDER."""

import json
import sys
from functools import partial
from pathlib import Path

import torch
from torch import distributed
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from prefix_ledger import sketch_weights
from prefix_ledger.integrations.verl.weights import local_tensors
from tests.support.sharded_sketch import network, train


def first_kind(**options):
    rounded = fsdp.MixedPrecision(param_dtype=torch.bfloat16)
    policy = fsdp.wrap.ModuleWrapPolicy([torch.nn.Linear])
    return fsdp.FullyShardedDataParallel(
        network(), device_id=torch.device("cpu"), mixed_precision=rounded, auto_wrap_policy=policy, **options
    )


def second_kind():
    rounded = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    return fsdp.fully_shard(network(), mesh=init_device_mesh("cpu", (2,)), mp_policy=rounded)


def sketch(model):
    return sketch_weights(local_tensors(model)).tolist()


def sketches(make):
    model, other = make(), make()
    found = {"new": sketch(model)}
    with torch.no_grad():
        model(torch.arange(37))
    found["after a forward pass"] = sketch(model)
    found["after a step"] = sketch(train(model, 0.01))
    other.load_state_dict(model.state_dict())
    return {**found, "reloaded": sketch(other)}


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    kinds = {
        "fsdp": first_kind,
        "fsdp with the original parameters": partial(first_kind, use_orig_params=True),
        "fsdp2": second_kind,
    }
    (folder / f"{rank}.json").write_text(json.dumps({name: sketches(make) for name, make in kinds.items()}))
    distributed.destroy_process_group()
