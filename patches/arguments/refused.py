"""Flags that cannot work here are refused, all at once, with the reason."""

from collections.abc import Iterator
from typing import Any, NoReturn

from mindspeed_adapter import refused
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.features import OFF_CUDA, WITHOUT_TE, Feature
from mindspeed_adapter.messages import flag_of

feature = Feature("refused")

NO_YAML = "It discards the other flags, and skips the adapter's checks. Pass the settings as flags."
WEIGHT_SHARDS = {
    "tensor_parallel_num_weight_shards": "tensor_model_parallel_size",
    "expert_tensor_parallel_num_weight_shards": "expert_tensor_parallel_size",
}

feature.refuse_flags(refused.OF_MINDSPEED)
feature.refuse_flags(refused.OF_SLIME)
feature.refuse_flags(refused.EVERYWHERE)
feature.refuse_flags(refused.WITHOUT_TE, WITHOUT_TE)
feature.refuse_flags(refused.OFF_CUDA, OFF_CUDA)
for _dest in WEIGHT_SHARDS:
    feature.flag(f"{flag_of(_dest)} above the TP size", f"{refused.NEEDS_TE}.", status="refused")
feature.flag("--yaml-cfg", NO_YAML, status="refused")


@feature.refuse
def refuse_extra_weight_shards(args: Any) -> Iterator[str]:
    for dest, size in WEIGHT_SHARDS.items():
        ranks = getattr(args, size) or args.tensor_model_parallel_size
        if (getattr(args, dest) or 0) > ranks > 0 and WITHOUT_TE.holds():
            yield f"{flag_of(dest)} is above the TP size. {refused.NEEDS_TE}."


@feature.replace(
    "megatron.training.yaml_arguments:load_yaml",
    "A YAML file takes the place of the flags, and of their validation.",
    retire="Megatron validates both in one way.",
)
def refuse_yaml(yaml_path: str) -> NoReturn:
    raise AdapterError(f"--yaml-cfg is not supported here. {NO_YAML}")
