"""Tokenizer flags, data files, empty splits, and nodes that share no storage."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.features import Feature

feature = Feature("data", is_stock=True)

BUILDER = "megatron.core.datasets.blended_megatron_dataset_builder:BlendedMegatronDatasetBuilder"

feature.flag("--tokenizer-type", "`PretrainedFromHF` is `HuggingFaceTokenizer`.", status="alias")
feature.flag("--tokenizer-name-or-path", "`--tokenizer-model`.", status="alias", type=str)
feature.toggle(
    "--tokenizer-not-use-fast",
    "`--tokenizer-hf-no-use-fast`. transformers 5 has only one kind of tokenizer.",
    status="alias",
)
feature.toggle(
    "--no-shared-storage", "Each node has its own folders, and builds its own dataset indices."
)


@feature.wrap(
    "megatron.training.arguments:_add_tokenizer_args", "Accept `--tokenizer-type PretrainedFromHF`."
)
def accept_mindspeed_tokenizer(original: Callable, parser: ArgumentParser) -> ArgumentParser:
    parser = original(parser=parser)
    action = parser._option_string_actions["--tokenizer-type"]
    action.choices = [*(action.choices or ()), "PretrainedFromHF"]
    return parser


@feature.translate
def translate_tokenizer(args: Namespace) -> None:
    from mindspeed_adapter.data.tokenizer import translate_tokenizer_flags

    translate_tokenizer_flags(args)


@feature.check
def check_full_validation(args: Namespace) -> Iterator[str]:
    if args.full_validation and not args.multiple_validation_sets:
        yield (
            "Without --multiple-validation-sets, Megatron's --full-validation crashes at the first "
            "evaluation. Use --eval-iters."
        )


@feature.check
def check_data_files(args: Namespace) -> Iterator[str]:
    from mindspeed_adapter.data.splits import check_files

    return check_files(args)


@feature.wrap(
    f"{BUILDER}.build",
    "Only global rank 0 builds dataset indices, and other nodes cannot read its disk.",
    retire="Megatron builds them once a node.",
)
def build_indices_on_each_node(original: Callable, self: Any) -> Any:
    from mindspeed_adapter.data.nodes import first_on_node_acts_as_rank_0, has_shared_storage

    if has_shared_storage():
        return original()
    with first_on_node_acts_as_rank_0(self.is_built_on_rank()):
        return original()


@feature.wrap(
    f"{BUILDER}.build_generic_dataset",
    "A split too small to hold a document makes Megatron count epochs for ever.",
    retire="Megatron skips an empty split.",
)
def skip_split_without_documents(original: Callable, cls: Any, args: tuple) -> Any:
    from mindspeed_adapter.data.splits import is_empty

    # The barriers are still met, because ranks that hold no data count on them.
    return original(cls=(lambda *_: None) if is_empty(cls, args) else cls)


@feature.wrap(
    "megatron.training.training:build_train_valid_test_data_loaders",
    "With an empty validation split, Megatron would evaluate on no data and crash.",
    retire="Megatron tests its validation loaders for None.",
)
def skip_empty_evaluation(original: Callable) -> Any:
    from mindspeed_adapter.data.splits import build_loaders

    return build_loaders(original)
