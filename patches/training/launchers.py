"""The launchers' defaults, and what a launch cannot do without."""

import importlib.util
import math
from argparse import Namespace
from collections.abc import Iterator

from mindspeed_adapter import features
from mindspeed_adapter.features import Feature
from mindspeed_adapter.messages import flag_of

feature = Feature("launchers", is_stock=True)

NEVER = 10**9
MODEL = ("num_layers", "hidden_size", "num_attention_heads", "max_position_embeddings")

feature.flag(
    "--num-train-epochs",
    "Passes over the training data, rounded up to a whole step. In place of `--train-iters`.",
    type=float,
)
feature.toggle("--verbose", "A launcher prints all of Megatron's lines.")
feature.flag(
    "--peak-tflops",
    "A device's peak, for the logged MFU, if the adapter does not know it.",
    type=float,
)
OF_LAUNCHERS = list(feature.flags)
feature.flag("--micro-batch-size", "In a launcher it is 1 if left out.")
feature.flag("--save-interval", "If a launcher is not given it, it saves only at the end.")
feature.flag("--eval-iters", "If a launcher is not given it, it takes each held-out sample once.")
feature.flag("--split", "A launcher holds nothing out, unless given this or an `--eval-*` flag.")
feature.flag("--log-interval", "If a launcher is not given it, a hundredth of the run, up to 100.")


def _is_launch(args: Namespace) -> bool:
    return getattr(args, "is_launcher", False) or features.dry_run


@feature.translate
def fill_in_defaults(args: Namespace) -> None:
    if not _is_launch(args) or "evaluates_whole" in args:  # Arguments may be validated twice.
        return
    typed = set(getattr(args, "typed_flags", ()))
    args.micro_batch_size = 1 if args.micro_batch_size is None else args.micro_batch_size
    args.save_interval = NEVER if args.save and args.save_interval is None else args.save_interval
    is_asked = args.eval_iters and typed & {"--eval-iters", "--eval-interval"}
    if args.data_path and args.split is None and not (is_asked or args.skip_train):
        args.split = "100,0,0"
    is_plain = args.dataloader_type in (None, "single") and not args.multiple_validation_sets
    args.evaluates_whole = is_plain and not typed & {"--eval-iters", "--full-validation"}
    args.logs_by_length = "--log-interval" not in typed
    args.has_two_lengths = args.num_train_epochs and (args.train_iters or args.train_samples)
    if args.num_train_epochs and not args.has_two_lengths:
        args.train_iters = 1  # Until the data is counted.


@feature.check
def check_launch(args: Namespace) -> Iterator[str]:
    if args.wandb_project and not (importlib.util.find_spec("wandb") or features.dry_run):
        yield "--wandb-project needs wandb. Run `pip install wandb`."
    if not _is_launch(args):
        if given := [flag.name for flag in OF_LAUNCHERS if flag.is_set(args)]:
            yield f"{', '.join(given)} is read only by the adapter's launchers. Remove it."
        return
    if args.has_two_lengths or (args.num_train_epochs and args.step_batch_size_schedule):
        yield "--num-train-epochs stands for --train-iters at one batch size. Give one length."
    for dest in ("num_train_epochs", "peak_tflops"):
        if getattr(args, dest) is not None and not 0 < getattr(args, dest) < math.inf:
            yield f"{flag_of(dest)} must be above 0."
    has_layers = (
        args.encoder_num_layers or args.hybrid_layer_pattern or args.hybrid_override_pattern
    )
    missing = [flag_of(dest) for dest in MODEL[bool(has_layers) :] if getattr(args, dest) is None]
    if missing:
        yield f"There is no whole model. Pass --hf-model, or {' '.join(missing)}."
    if args.seq_length is None and args.encoder_seq_length is None:
        yield "There is no sequence length. Pass --seq-length."
    if not features.dry_run:
        yield from _missing(args)


def _missing(args: Namespace) -> Iterator[str]:
    lists = ("data_args_path", "per_split_data_args_path", "mock_data")
    paths = (f"{split}data_path" for split in ("", "train_", "valid_", "test_"))
    if not any(getattr(args, dest) for dest in (*paths, *lists)):
        yield "There is no data. Pass --data-path, or --mock-data."
    if not (args.tokenizer_type or args.vocab_file):
        yield "There is no tokenizer. Pass --hf-model, or --tokenizer-name-or-path."
    if not args.skip_train and args.lr is None:
        yield "There is no learning rate. Pass --lr."
    if not (args.train_iters or args.train_samples or args.skip_train):
        yield "The run has no length. Pass --num-train-epochs, --train-iters or --train-samples."
    if args.wandb_project and not args.wandb_exp_name:
        yield "--wandb-project needs the run's name. Pass --wandb-exp-name."
