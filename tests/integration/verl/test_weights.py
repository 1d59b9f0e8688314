"""The sketch of one rank, under each way in which verl's engines hold a model."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

from prefix_ledger import sketch_weights
from prefix_ledger.integrations.verl.weights import local_tensors
from tests.support.processes import ROOT, spawn

pytestmark = [pytest.mark.isolated, pytest.mark.timeout(600)]


def test_under_fsdp_it_follows_a_step_and_neither_a_forward_pass_nor_a_reload(tmp_path):
    command = [sys.executable, "-m", "tests.support.verl.sharded"]
    with spawn(*command, 0, tmp_path, cwd=ROOT) as first, spawn(*command, 1, tmp_path, cwd=ROOT) as second:
        assert [first.wait(300), second.wait(300)] == [0, 0]
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert list(ranks[0]) == ["fsdp", "fsdp with the original parameters", "fsdp2"]
    for kind in ranks[0]:
        assert ranks[0][kind]["new"] != ranks[1][kind]["new"], kind
        for sketches in (rank[kind] for rank in ranks):
            assert sketches["new"] == sketches["after a forward pass"] != sketches["after a step"], kind
            assert sketches["after a step"] == sketches["reloaded"], kind


def test_megatrons_offloaded_buffers_are_read_from_their_copies():
    """The stand-in has the attributes that verl's `offload_megatron_model_to_cpu` reads, and is emptied likewise."""
    dense, experts, frozen = torch.randn(300), torch.randn(40), torch.randn(5, 5)
    stage = SimpleNamespace(
        buffers=[SimpleNamespace(param_data=dense)],
        expert_parallel_buffers=[SimpleNamespace(param_data=experts)],
        parameters=lambda: [torch.nn.Parameter(dense[:100]), frozen],
    )

    def sketch():
        return sketch_weights(local_tensors([stage])).tolist()

    seen = [sketch()]
    for tensor in (dense, experts, frozen):
        tensor[0] += 1
        assert sketch() not in seen
        seen.append(sketch())
    parameters = stage.parameters()
    stage.parameters = lambda: parameters
    for buffer in (dense, experts):
        buffer.cpu_data = buffer.clone()
        buffer.untyped_storage().resize_(0)
    assert sketch() == seen[-1]
