"""A stand-in for FSDP and Megatron, behind verl's own workers and loss: AdamW on one CPU."""

import hashlib
import os
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM
from verl.utils import tensordict_utils
from verl.workers.engine import BaseEngine, EngineRegistry

from tests.support.verl import notes

if "WORLD_SIZE" in os.environ and not torch.distributed.is_initialized():
    torch.distributed.init_process_group("gloo")  # verl would ask for a second backend


def _jagged(rows):
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def _stall_if_planned(place):
    """The test then kills the job there, or lets it go on."""
    if place in notes.plan().get("stalls", []) and not notes.path(place).exists():
        notes.note("stalled")
        while not notes.path(place).exists():
            time.sleep(0.05)


def weights_digest(model):
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in model.parameters())).hexdigest()[:12]


@EngineRegistry.register(model_type="language_model", backend="fsdp", device="cpu")
class Learner(BaseEngine):
    is_param_offload_enabled = is_optimizer_offload_enabled = False

    def __init__(self, model_config, engine_config, optimizer_config, checkpoint_config):
        self.module = AutoModelForCausalLM.from_pretrained(model_config.local_path)
        self._optimizer = torch.optim.AdamW(self.module.parameters(), lr=optimizer_config.lr)
        self._updates = 0

    def initialize(self):
        pass

    def train_mode(self, **_):
        return nullcontext()

    eval_mode = train_mode

    def get_data_parallel_size(self):
        return 1

    def get_data_parallel_rank(self):
        return 0

    def get_data_parallel_group(self):
        return None

    def is_mp_src_rank_with_outputs(self):
        return True

    def get_per_tensor_param(self, **_):
        return self.module.state_dict().items(), None

    def optimizer_zero_grad(self):
        self._optimizer.zero_grad()

    def optimizer_step(self):
        _stall_if_planned(f"update {self._updates + 1}")
        time.sleep(notes.plan().get("update_seconds", 0))
        self._optimizer.step()
        return 0.0

    def lr_scheduler_step(self):
        self._updates += 1

    def forward_backward_batch(self, data, loss_function, forward_only=False):
        chosen, entropies = [], []
        for ids in data["input_ids"].unbind():
            table = self.module(ids[None]).logits[0].log_softmax(-1)
            chosen.append(table.gather(1, ids.roll(-1)[:, None])[:, 0])
            entropies.append(-(table.exp() * table).sum(-1))
        output = {"log_probs": _jagged(chosen), "entropy": _jagged(entropies)}
        if forward_only:
            return {"model_output": output, "loss": [0.0], "metrics": {}}
        self._note(data)
        tensordict_utils.assign_non_tensor(data, batch_num_tokens=data["loss_mask"].sum().item(), dp_size=1)
        loss, metrics = loss_function(model_output=output, data=data)
        loss.backward()
        return {"model_output": {}, "loss": [loss.item()], "metrics": {name: [m] for name, m in metrics.items()}}

    def _note(self, data):
        for row in range(len(data)):
            if (mask := data["response_mask"][row].tolist()) and any(mask):  # or it is verl's padding
                notes.note(
                    "learned",
                    update=self._updates + 1,
                    weights=weights_digest(self.module),
                    sample=f"row{int(data['index'][row])}.{int(data['session_id'][row])}",
                    drawn_in=int(data["global_steps"][row]),
                    versions=[data["extra_fields"][row][f"{end}_global_steps"] for end in ("min", "max")],
                    start=len(data["prompts"][row]),
                    ids=data["responses"][row].tolist(),
                    mask=mask,
                    logprobs=data["rollout_log_probs"][row].tolist(),
                    reward=data["rm_scores"][row].sum().item(),
                )

    def save_checkpoint(self, local_path, hdfs_path=None, global_step=0, max_ckpt_to_keep=None):
        folder = Path(local_path)
        folder.mkdir(parents=True, exist_ok=True)
        torch.save([self.module.state_dict(), self._optimizer.state_dict(), self._updates], folder / "partial.pt")
        _stall_if_planned(f"save {global_step}")
        (folder / "partial.pt").rename(folder / "state.pt")

    def load_checkpoint(self, local_path, hdfs_path=None, del_local_after_load=False):
        weights, optimizer, self._updates = torch.load(Path(local_path) / "state.pt")
        self.module.load_state_dict(weights)
        self._optimizer.load_state_dict(optimizer)
