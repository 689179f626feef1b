"""MindSpeed's uneven pipelines, as Megatron's pipeline layout."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any

from mindspeed_adapter.features import Feature
from mindspeed_adapter.parallel import stages

feature = Feature("pipeline")


def _numbers(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() for word in words):
        raise ArgumentTypeError(f"expected whole numbers with commas between, not {text!r}")
    return [int(word) for word in words]


feature.flag(
    "--noop-layers",
    "Which of the `--num-layers` places, from 0, stay empty. It becomes a "
    "`--pipeline-model-parallel-layout` of the other layers, which are numbered without gaps.",
    status="alias",
    type=_numbers,
)
feature.flag(
    "--num-layer-list",
    "How many layers each pipeline stage has. It becomes a `--pipeline-model-parallel-layout`.",
    status="alias",
    type=_numbers,
)
feature.translate(stages.to_upstream_layout)
feature.check(stages.check_stages)


@feature.wrap(
    "megatron.training.arguments:parse_args",
    "`--num-layers` must count real layers before a model or a checkpoint is compared with it.",
)
def count_real_layers(original: Callable) -> Any:
    args = original()
    stages.drop_noop_layers(vars(args))
    return args
