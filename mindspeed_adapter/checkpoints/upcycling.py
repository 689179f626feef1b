"""`--moe-use-upcycling`: a dense checkpoint's MLPs become the first weights of experts."""

import copy
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.upcycling_utils import upcycle_state_dict
from megatron.core.utils import unwrap_model

from mindspeed_adapter.checkpoints.locate import locate
from mindspeed_adapter.checkpoints.names import chunk_keys
from mindspeed_adapter.checkpoints.saved_model import read_common_state
from mindspeed_adapter.messages import log_rank_0
from mindspeed_adapter.models.family import family_of
from mindspeed_adapter.patching.swap import swapped


def load_upcycled(load: Callable, chunks: list, optimizer: Any, args: Namespace) -> Any:
    """`load` is the call of Megatron's. A checkpoint that has experts already is resumed."""
    found = locate(args, args.load)
    if not found or getattr(read_common_state(found.folder).get("args"), "num_experts", None):
        return load()
    whole = family_of(args).model_config(args)
    config = whole.transformer = copy.copy(whole.transformer)
    config.num_moe_experts, config.expert_model_parallel_size = None, 1
    config.ffn_hidden_size = config.moe_ffn_hidden_size * args.moe_upcycling_granularity
    config.moe_router_enable_expert_bias = False
    dense = whole.get_builder_cls()(whole).build_distributed_models(
        ProcessGroupCollection.use_mpu_process_groups(),
        wrap_with_ddp=False,
        data_parallel_random_init=False,
    )
    with swapped(args, finetune=True):
        result = load(ddp_model=dense, optimizer=None, opt_param_scheduler=None)
    models = unwrap_model(chunks)
    state = upcycle_state_dict(models, unwrap_model(dense))
    for key, model in zip(chunk_keys(len(models)), models, strict=True):
        model.load_state_dict(state[key])
    if optimizer is not None:
        optimizer.reload_model_params()
    log_rank_0(f"the MLPs of {found.folder} are copied into the experts.")
    return result
