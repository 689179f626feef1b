"""Tokenizer flags, data files, empty splits, and nodes that share no storage."""

import math
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mindspeed_adapter.data.tokenizer import OF_MINDSPEED, translate_tokenizer_flags
from mindspeed_adapter.features import Feature, add_choices
from mindspeed_adapter.patching.swap import swapped

feature = Feature("data", is_stock=True)

BUILDER = "megatron.core.datasets.blended_megatron_dataset_builder:BlendedMegatronDatasetBuilder"

feature.flag(
    "--tokenizer-type",
    "`PretrainedFromHF` is `HuggingFaceTokenizer`. So is `MagistralTokenizer`, once transformers "
    "has converted the tekken.json in `--tokenizer-model`.",
    status="alias",
)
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
    "megatron.training.arguments:_add_tokenizer_args", "Accept MindSpeed's types of tokenizer."
)
def accept_mindspeed_tokenizer(original: Callable, parser: ArgumentParser) -> ArgumentParser:
    return add_choices(original(parser=parser), "--tokenizer-type", *OF_MINDSPEED)


@feature.translate
def translate_tokenizer(args: Namespace) -> None:
    translate_tokenizer_flags(args)


@feature.wrap(
    "megatron.core.tokenizers.text.libraries.huggingface_tokenizer:HuggingFaceTokenizer.__init__",
    "`GPT2BPETokenizer` asks the Hub for GPT-2's tokenizer, even when it is given both files.",
    retire="Megatron builds it from the files.",
)
def read_bpe_files(
    original: Callable, tokenizer_path: str, vocab_file: Any, merges_file: Any
) -> None:
    if not (tokenizer_path == "gpt2" and vocab_file and merges_file):
        return original()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
        for name, path in {"vocab.json": vocab_file, "merges.txt": merges_file}.items():
            Path(folder, name).symlink_to(Path(path).resolve(strict=True))
        original(tokenizer_path=folder)


@feature.translate
def validate_one_at_a_time(args: Namespace) -> None:
    """Megatron's full validation loads single samples, and counts each as an iteration."""
    if args.full_validation:
        names = ("tensor_model", "pipeline_model", "context")
        replica = math.prod(getattr(args, f"{name}_parallel_size") for name in names)
        args.eval_micro_batch_size = 1
        args.eval_global_batch_size = args.world_size // max(replica, 1)


@feature.check
def check_full_validation(args: Namespace) -> Iterator[str]:
    if args.multiple_validation_sets and not (args.full_validation or args.skip_train):
        yield "--multiple-validation-sets needs --full-validation. Add it."
    is_interleaved = (
        args.num_layers_per_virtual_pipeline_stage or args.num_virtual_stages_per_pipeline_rank
    )
    if args.full_validation and is_interleaved:
        yield (
            "--full-validation runs one micro-batch, too few for virtual stages. Use --eval-iters."
        )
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
    "Only global rank 0 builds dataset indices, and other nodes cannot read its disk. A cached one "
    "may be a pickle.",
    retire="Megatron builds them once a node, and loads no pickle.",
)
def build_indices_on_each_node(original: Callable, self: Any) -> Any:
    import numpy

    from mindspeed_adapter.data.indexed import load_cached
    from mindspeed_adapter.data.nodes import first_on_node_acts_as_rank_0, has_shared_storage

    with swapped(numpy, load=load_cached):
        if has_shared_storage():
            return original()
        with first_on_node_acts_as_rank_0(self.is_built_on_rank()):
            return original()


@feature.wrap(
    "megatron.core.datasets.gpt_dataset:GPTDataset._build_document_sample_shuffle_indices",
    "It would take the cached indices of other data that once had the same path.",
    retire="Megatron keys its cache by content.",
)
def key_cache_by_content(original: Callable, self: Any) -> Any:
    from mindspeed_adapter.data.indexed import key_by_content

    key_by_content(self)
    return original()


@feature.replace(
    "megatron.training.datasets.data_samplers:MegatronFullValidationSampler.__iter__",
    "A data-parallel rank that runs out of samples starts again, so some count twice.",
    retire="Megatron pads with masked samples.",
)
def validate_each_once(self: Any) -> Iterator[list[int | None]]:
    rank, total = self.data_parallel_rank, self.total_samples
    places = range(rank, total + rank, self.data_parallel_size)
    return ([place if place < total else None] for place in places)  # None is a masked sample.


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
