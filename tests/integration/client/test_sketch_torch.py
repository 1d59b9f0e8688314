"""The sketch of the weights, on torch: in one process, and sharded over several."""

import copy
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from prefix_ledger.client.sketch import decode, drift, local_sketch, same_weights, sketch_weights
from prefix_ledger.errors import UsageError
from tests.support import sharded_sketch
from tests.support.sharded_sketch import SHAPES, network, train

pytestmark = pytest.mark.peers


@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int64", "uint8", "bool"]
)
def test_torch_and_numpy_agree(dtype):
    generator = torch.Generator().manual_seed(0)
    tensors = [(9 * torch.rand(shape, generator=generator)).to(getattr(torch, dtype)) for shape in [(), *SHAPES] * 2]
    tensors.append(tensors[-1].transpose(0, -1))
    arrays = [tensor.double().numpy() for tensor in tensors]
    assert same_weights(local_sketch(tensors), local_sketch(arrays))
    assert same_weights(local_sketch(tensors[:5] + arrays[5:]), local_sketch(arrays))


def test_a_module_is_its_trainable_parameters_or_all_if_it_has_none():
    model = network()
    everything = local_sketch(dict(model.named_parameters()))
    assert same_weights(local_sketch(model), everything)
    model.requires_grad_(False)
    assert same_weights(local_sketch(model), everything)
    model[2].weight.requires_grad_(True)
    assert same_weights(local_sketch(model), local_sketch({"2.weight": model[2].weight}))


def test_a_tied_parameter_counts_once():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    assert same_weights(local_sketch(model), local_sketch({"0.weight": model[0].weight}))


def test_wrappers_do_not_change_it():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = network()
    before = local_sketch(model)
    model[2] = checkpoint_wrapper(model[2])
    wrapped = torch.compile(nn.DataParallel(model), backend="eager")
    assert same_weights(local_sketch(wrapped), before)
    assert same_weights(local_sketch(wrapped.state_dict()), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_small_step_is_seen_and_measured(dtype):
    model = network().to(dtype)
    nn.init.normal_(model[2].weight, std=1e-4)
    origin = sketch_weights(model)
    after = {rate: local_sketch(train(copy.deepcopy(model), rate)) for rate in (1e-6, 2e-6)}
    assert not same_weights(after[1e-6], origin)
    assert drift(after[2e-6], after[1e-6], origin) == pytest.approx(1, abs=0.3)


def test_it_neither_changes_nor_depends_on_the_state_of_torch():
    model = network()
    before, generator = local_sketch(model), torch.get_rng_state()
    with torch.autograd.graph.saved_tensors_hooks(lambda _: pytest.fail("a graph was built"), lambda saved: saved):
        for mode in torch.autocast("cpu", torch.bfloat16), torch.inference_mode(), torch.device("meta"):
            with mode:
                assert np.array_equal(local_sketch(model), before)
    assert torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), generator)


def test_tensors_without_their_numbers_are_refused():
    partitioned, offloaded = network(), network()
    partitioned[2].weight.data = torch.empty(0)
    offloaded[2].weight.untyped_storage().resize_(0)
    for weights, cause in [
        (network().to("meta"), "meta"),
        (nn.LazyLinear(3), "uninitialized"),
        (partitioned, "ZeRO-3"),
        (offloaded, "emptied"),
        (torch.eye(3).to_sparse(), "sparse"),
        (nn.ReLU(), "no numbers"),
        (network().parameters(), "only once"),
    ]:
        with pytest.raises(UsageError, match=cause):
            local_sketch(weights)


@pytest.mark.parametrize("ranks", [2, 4] if os.environ.get("SOAK") else [2])
def test_each_rank_gets_the_sketch_of_the_whole_model(ranks, tmp_path):
    processes = [
        subprocess.Popen([sys.executable, "-P", sharded_sketch.__file__, str(rank), str(ranks), tmp_path])
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(ranks)]
    assert {"fsdp", "fsdp after generating", "fsdp after a step", "tensor parallel", "ddp"} < set(reports[0])
    for case, first in reports[0].items():
        for report in reports:
            assert same_weights(decode(report[case]["whole"]), decode(first["unsharded"])), case
    for case in "fsdp", "fsdp after generating", "fsdp after a step":
        shards = [decode(report[case]["local"]) for report in reports]
        assert same_weights(sum(shards), decode(reports[0][case]["unsharded"])), case


def test_another_frozen_base_under_the_same_adapter_is_not_the_checkpoints_weights(learner):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4).requires_grad_(False), torch.nn.Linear(4, 4))
    with learner.open(weights=model) as job:
        learner.save(job, 1)
    model[0].requires_grad_()
    learner.open(1, weights=model).close()
    model[0].requires_grad_(False).weight.add_(0.1)
    with pytest.raises(UsageError, match="not those that run 'job' saved"):
        learner.open(1, weights=model)
