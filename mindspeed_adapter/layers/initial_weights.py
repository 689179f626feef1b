"""Initial weights that depend on the seed and the model, and not on the layout.

Megatron draws each shard from a generator of its rank, and on the host gives ranks' experts equal
weights. Here a tensor is drawn whole, from a seed of its checkpoint key, and each rank keeps its
part.
"""

import hashlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core import mpu
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from megatron.core.tensor_parallel import layers
from torch import Tensor

from mindspeed_adapter import platforms
from mindspeed_adapter.layers.te.linear import TELinear
from mindspeed_adapter.patching.swap import swapped

Method = Callable[[Tensor], Any]
# Other parameters that Megatron draws, and the config's field that says how.
DRAWN = {
    "router.weight": "init_method",
    "router.bias": "init_method",
    "gate_weight": "init_method",
    "softmax_offset": "init_method",
    "position_embeddings.weight": "embedding_init_method",
}


def seed_of(*key: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


def build_and_draw(
    build: Callable[[], None], model: Any, seed: int, vocabulary: int | None
) -> None:
    """`build` constructs `model`. The rows past `vocabulary` only pad it, and start at zero."""
    methods: dict[Tensor, Method] = {}

    def put_off(original: Callable, place: int, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        given = [*args[:place], lambda tensor: None, *args[place + 1 :]]
        methods[weight] = args[place]
        return original(weight, *given, **kwargs)

    with swapped(
        layers,
        _initialize_affine_weight_gpu=partial(put_off, layers._initialize_affine_weight_gpu, 0),
        _initialize_affine_weight_cpu=partial(put_off, layers._initialize_affine_weight_cpu, 4),
    ):
        build()
    methods |= _other_methods(model)
    group = mpu.get_data_parallel_group(with_context_parallel=True)
    entries = model.sharded_state_dict(metadata={"dp_cp_group": group}).values()
    shards = {entry.data: entry for entry in entries if isinstance(entry.data, Tensor)}
    with torch.no_grad():
        for parameter in (x for x in model.parameters() if x in methods):
            draw = partial(_draw, methods[parameter], seed, vocabulary)
            if isinstance(entry := shards[parameter], ShardedTensorFactory):
                parameter.copy_(entry.merge_fn(dict_list_map_outplace(draw, entry.build())))
            else:
                draw(entry)


def _other_methods(model: Any) -> dict[Tensor, Method]:
    config, found = model.config, {}
    for name, parameter in model.named_parameters():
        if method := getattr(parameter, "init_method", None):
            found[parameter] = method
        for ending in filter(name.endswith, DRAWN):
            found[parameter] = getattr(config, DRAWN[ending])
        if name == "output_layer.weight" and model.share_embeddings_and_output_weights:
            found[parameter] = config.embedding_init_method
    for module in model.modules():
        if isinstance(module, TELinear) and module.local_class is None:
            found[module.weight] = module.init_method
        elif hasattr(module, "A_log") and hasattr(module, "conv1d_weight"):  # Mamba2's own ranges.
            bound = config.mamba_d_conv**-0.5
            uniform = partial(torch.nn.init.uniform_, a=-bound, b=bound)
            found |= {module.conv1d_weight: uniform, module.conv1d_bias: uniform}
            found[module.A_log] = lambda x: x.uniform_(1, 16).log_()
            found[module.dt_bias] = _inverse_softplus_of_steps
    return found


def _inverse_softplus_of_steps(x: Tensor) -> Tensor:
    return x.uniform_(math.log(0.001), math.log(0.1)).exp_().expm1_().log_()


def _draw(method: Method, seed: int, vocabulary: int | None, shard: Any) -> Tensor:
    data, stacked = shard.data, shard.prepend_axis_num
    whole = torch.zeros(shard.global_shape[stacked:], dtype=torch.float32, device=data.device)
    generators: Any = torch if data.device.type == "cpu" else platforms.current().runtime
    seed_it = torch.default_generator.manual_seed if generators is torch else generators.manual_seed
    state = generators.get_rng_state()
    seed_it(seed_of(seed, shard.key, *map(int, shard.global_offset[:stacked])))
    method(whole[:vocabulary] if shard.allow_shape_mismatch else whole)
    generators.set_rng_state(state)
    places = zip(shard.global_offset[stacked:], data.shape, strict=True)
    return data.copy_(whole[tuple(slice(at, at + size) for at, size in places)])
