"""Decodes with the experts in pinned host memory, and those used lately in slots on the GPU."""

import collections

import mixture_of_experts
import torch
from peers import gpu_budget
from torch import nn

WORKSPACE = 192 * 2**20  # for activations, the KV cache and cuBLAS


class CachedExperts(nn.Module):
    """Runs the model's own experts, with a slot's number in place of an expert's."""

    def __init__(self, experts: nn.Module) -> None:
        super().__init__()
        self.experts = experts
        self.weights = [(each, each.detach().cpu().pin_memory()) for each in experts.parameters()]
        self.make_slots(0)

    def make_slots(self, slots: int) -> None:
        for weight, stored in self.weights:
            weight.data = stored[:slots].to(weight.device, copy=True)
        self.experts.num_experts = slots
        self.slots = collections.OrderedDict((index, index) for index in range(slots))

    def slot_of(self, expert: int) -> int:
        if expert not in self.slots:
            slot = self.slots[expert] = self.slots.popitem(last=False)[1]
            for weight, stored in self.weights:
                weight[slot].copy_(stored[expert], non_blocking=True)
        self.slots.move_to_end(expert)
        return self.slots[expert]

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        slots = [self.slot_of(expert) for expert in chosen.flatten().tolist()]
        return self.experts(x, chosen.new_tensor(slots).view_as(chosen), shares)


parser = mixture_of_experts.parser()
parser.add_argument("--budget", type=int, required=True)
options = parser.parse_args()
model = mixture_of_experts.make_model(options.experts)
blocks = [layer.mlp for layer in model.model.layers]
of_experts = sum(gpu_budget.size_of(block.experts) for block in blocks)
for block in blocks:
    block.experts = CachedExperts(block.experts)
gpu_budget.limit(options.budget)
# The pool holds more than the other weights, which lie scattered between the experts' places.
room = options.budget - torch.cuda.memory_reserved() - WORKSPACE
for block in blocks:
    block.experts.make_slots(model.config.num_experts * room // of_experts)
mixture_of_experts.decode(model, options)
