"""The half of train.py that you would replace: a tiny transformer, a task with a tool, and a GRPO update.

The model says numbers from 0 to 31 for two turns. The tool is a till: it adds them to a running total, and answers
with that. The reward is the final total, as a share of the most that it could be.
"""

from __future__ import annotations

import random

import torch
from torch import Tensor, nn

from prefix_ledger import Trajectory

NUMBERS = 32
END = NUMBERS  # the token that ends a turn
TURNS = 2
MAX_TOKENS = 24

# How a sum is split among threads changes its last bits.
torch.set_num_threads(1)


def prompt_for(group: str) -> list[int]:
    return random.Random(group).choices(range(NUMBERS), k=4)


def use_tool(total: int, said: list[int]) -> int:
    """The till's new total."""
    return total + sum(token for token in said if token != END)


def as_tokens(total: int) -> list[int]:
    return [total // NUMBERS % NUMBERS, total % NUMBERS]


def reward_for(total: int) -> float:
    return total / (TURNS * MAX_TOKENS * (NUMBERS - 1))


class Policy(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.positions = nn.Embedding(NUMBERS + 1, width), nn.Embedding(128, width)
        self.layer = nn.TransformerEncoderLayer(width, 2, 4 * width, dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, NUMBERS + 1)

    def forward(self, ids: Tensor) -> Tensor:
        """The log-probabilities of the token after each position."""
        length = ids.shape[1]
        hidden = self.tokens(ids) + self.positions.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        return torch.log_softmax(self.head(self.layer(hidden, mask, is_causal=True)), -1)

    @torch.inference_mode()
    def sample(self, rollout: str, context: list[int]) -> tuple[int, float]:
        """The next token and its log-probability, to the last bit the same whenever it is asked for.

        So there is no batch and no cache, and the noise depends only on the rollout and the position.
        """
        logprobs = self(torch.tensor([context]))[0, -1]
        [token] = random.Random(f"{rollout}:{len(context)}").choices(range(len(logprobs)), logprobs.exp().tolist())
        return token, logprobs[token].item()


def grpo_update(policy: Policy, optimiser: torch.optim.Optimizer, batch: list[Trajectory], group_size: int) -> float:
    """One clipped policy-gradient step on a batch that is in order of group. Returns its mean reward."""
    rewards = torch.tensor([(each.meta or {})["reward"] for each in batch]).view(-1, group_size)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    optimiser.zero_grad()
    for trajectory, advantage in zip(batch, advantages.flatten(), strict=True):
        for call in trajectory.calls:
            ids = torch.tensor(call.prompt_ids + call.ids)
            logprobs = policy(ids[None, :-1])[0].gather(1, ids[1:, None])[-call.tokens :, 0]
            ratio = (logprobs - torch.tensor(call.logprobs)).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            (-gain.sum() / (len(batch) * TURNS * MAX_TOKENS)).backward()  # type: ignore[no-untyped-call]
    optimiser.step()
    return rewards.mean().item()
