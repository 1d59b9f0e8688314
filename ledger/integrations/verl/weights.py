"""The sketch of the actor's weights, by which the ledger tells whether a restart has rebuilt them.

The parameters live in verl's training workers. Each sketches the part that it holds, wherever that lies at the moment,
so nothing is gathered or moved to a GPU, and no collective runs.
"""

from __future__ import annotations

import logging
import uuid
from functools import partial
from typing import Any

import ray
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from verl.utils.device import get_torch_device

from prefix_ledger import sketch_weights

_log = logging.getLogger("prefix_ledger")


def evidence(trainer: Any, fingerprint: object) -> dict[str, Any]:
    """The `weights` and `fingerprint` of the job. An engine of the user's own may hold its parameters in any way."""
    try:
        _actor_sketch(trainer)
    except ray.exceptions.RayTaskError as error:
        _log.warning("the actor's weights cannot be read, so a restart goes back to the last save: %r", error.cause)
        return {"fingerprint": {"unchecked": uuid.uuid4().hex}}  # which no other launch has
    return {"weights": partial(_actor_sketch, trainer), "fingerprint": {"fingerprint": fingerprint}}


def _actor_sketch(trainer: Any) -> Any:
    return sum(ray.get([rank.__ray_call__.remote(_of_a_rank) for rank in trainer.actor_rollout_wg.workers]))


def _of_a_rank(process: Any) -> Any:
    """One process serves several roles, such as the actor and the critic. Only the actor's weights make tokens."""
    [actor] = (role.actor for role in process.worker_dict.values() if getattr(role, "actor", None))
    get_torch_device().synchronize()  # verl offloads parameters without waiting for the copy
    return sketch_weights(local_tensors(actor.engine.module))


def local_tensors(module: Any) -> list[Any]:
    """This rank's part of a model. It has the frozen parameters too, since a restart can load other ones."""
    if isinstance(module, list):  # the stages of a pipeline
        return [tensor for stage in module for tensor in local_tensors(stage)]
    if hasattr(module, "expert_parallel_buffers"):
        # Megatron keeps the trainable parameters in a few large buffers, which verl empties when it offloads them.
        buffers = [each.param_data for each in (*module.buffers, *module.expert_parallel_buffers)]
        frozen = [each for each in module.parameters() if not each.requires_grad]
        return [each if each.untyped_storage().nbytes() else each.cpu_data for each in buffers] + frozen
    # After a forward pass, either kind of FSDP can leave a gathered and rounded copy in the place of a shard.
    if isinstance(module, FullyShardedDataParallel):
        flat = [each._flat_param for each in module.fsdp_modules(module) if each._has_params]
        return [getattr(each, "_local_shard", each) for each in flat]
    for each in module.modules():
        if isinstance(each, FSDPModule):
            each.reshard()
    return [each.to_local() if isinstance(each, DTensor) else each for each in module.parameters()]
