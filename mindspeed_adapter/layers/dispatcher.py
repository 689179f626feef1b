"""Taking tokens to their experts and back, with fused permutations and overlapped all-to-all."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.layers.experts import Grouped
from mindspeed_adapter.ops.permute import permute, permute_scalars, unpermute
from mindspeed_adapter.parallel.expert_plan import ExpertPlanner, Stage
from mindspeed_adapter.parallel.round_trip import RoundTrip
from mindspeed_adapter.patching.swap import swapped

Compute = Callable[[Tensor, Tensor], Tensor]


class StagedDispatcher(MoETokenDispatcher):
    """`run` is dispatch, experts and combine in one, since they interleave.

    Megatron's separate steps before and after it only hand their arguments on.
    """

    def __init__(
        self,
        num_local_experts: int,
        local_expert_indices: list[int],
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
    ) -> None:
        super().__init__(config, pg_collection)
        self.overlaps = config.moe_alltoall_overlap_comm and self.ep_size > 1
        stages = config.moe_alltoall_overlap_stages if self.overlaps else 1
        self.planner = ExpertPlanner(config.num_moe_experts, stages, self.ep_size, self.tp_ep_group)

    def adopt(self, layer: MoELayer) -> None:
        """Call this once the layer has built its experts."""
        if self.overlaps and not isinstance(layer.experts, Grouped):
            raise AdapterError(
                f"--moe-alltoall-overlap-comm cannot run the {type(layer.experts).__name__} that "
                "this spec builds. Remove the flag, or ask the spec for grouped experts."
            )
        layer.shared_expert_overlap = self.overlaps or self.config.moe_shared_expert_overlap

    def dispatch_preprocess(self, tokens: Tensor, routing_map: Tensor, probs: Tensor) -> tuple:
        return tokens, (probs, routing_map)

    def token_dispatch(self, tokens: Tensor, routing: tuple) -> tuple:
        return tokens, routing

    def token_combine(self, output: Tensor) -> Tensor:
        return output

    combine_postprocess = token_combine

    def run(self, layer: MoELayer, hidden: Tensor, probs: Tensor, routing_map: Tensor) -> Tensor:
        """hidden: [S, B, H]. probs, routing_map: [S * B, E]. Returns [S, B, H]."""
        keys, experts = self.planner.sort_keys(routing_map, self.config.moe_router_topk)
        chosen, values = vars(probs).get("top_values", (None, None))
        probs = values if chosen is experts else probs.gather(1, experts)
        stages = self.planner.stages(routing_map)
        count = sum(sum(stage.sent) for stage in stages)
        if count > keys.numel():
            raise AdapterError(
                "The router chose more than --moe-router-topk experts for a token. Remove "
                "--moe-permute-fusion and --moe-alltoall-overlap-comm to use such a router."
            )
        rows, places = permute(hidden.flatten(0, -2), keys, count)
        probs = permute_scalars(probs, places, count)

        if self.ep_size == 1:
            rows = self._compute(self._prepare(layer, stages[0]), stages[0], rows, probs)
            shared = _shared_output(layer, hidden)
        else:
            trip = RoundTrip(self.ep_group, [s.sent for s in stages], [s.received for s in stages])
            trip.dispatch(rows, probs)
            del rows
            # Made first, so that the weights' gradients come last and hide the final transfers.
            prepared = [self._prepare(layer, stage) for stage in stages]
            for index, stage in enumerate(stages):
                trip.reply(index, self._compute(prepared[index], stage, *trip.receive(index)))
            # Here it hides the last transfer of forward, and the first of backward.
            shared = _shared_output(layer, hidden)
            rows = trip.combine()
        output = unpermute(rows, places).view_as(hidden)
        return output if shared is None else output + shared

    def _prepare(self, layer: MoELayer, stage: Stage) -> Compute:
        if isinstance(layer.experts, Grouped):
            return layer.experts.prepare(stage.experts, stage.groups, defer=self.overlaps)
        return lambda rows, probs: layer.experts(rows, torch.tensor(stage.groups.sizes), probs)[0]

    def _compute(self, experts: Compute, stage: Stage, rows: Tensor, probs: Tensor) -> Tensor:
        """rows: [M, H], as they arrived. Returns their results, in the same order."""
        # Uneven gathers and reductions as all-to-alls: every backend has those, for no rows too.
        own = [len(rows)] * self.tp_size
        if self.tp_size > 1:
            rows, probs = (
                all_to_all(self.tp_group, torch.cat([each] * self.tp_size), stage.shares, own)
                for each in (rows, probs)
            )
        if stage.keys is None:
            rows = experts(rows, probs)
        else:
            rows, places = permute(rows, stage.keys, len(rows))
            rows = unpermute(experts(rows, permute_scalars(probs, places, len(rows))), places)
        if self.tp_size > 1:
            rows = all_to_all(self.tp_group, rows, own, stage.shares)
            rows = rows.unflatten(0, (self.tp_size, own[0])).sum(0)
        return rows


def _shared_output(layer: Any, hidden: Tensor) -> Tensor | None:
    """The shared expert's output, if the layer has left that to its dispatcher."""
    if not layer.shared_expert_overlap:
        return None
    with swapped(layer, shared_expert_overlap=False):
        return layer.shared_experts_compute(hidden)
