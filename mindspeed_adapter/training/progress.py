"""Megatron's loop ends with status 0 whether or not it has trained."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron.training import training

from mindspeed_adapter.checkpoints.folder import is_same
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import log_rank_0
from mindspeed_adapter.patching.swap import swapped


def skip_finished_run(args: Namespace) -> None:
    """Once the checkpoint is loaded. With no step left, the run goes on as `--skip-train` does."""
    if args.skip_train or args.iteration < args.train_iters:
        return
    if args.save and not is_same(args.load, args.save):
        raise AdapterError(
            f"The checkpoint is at iteration {args.iteration} and the run ends at "
            f"{args.train_iters}, so nothing would be trained for --save {args.save}. Pass "
            "--finetune to count from 0, or make the run longer."
        )
    log_rank_0(
        f"--load has done {args.iteration} of {args.train_iters} iterations, so none is trained."
    )
    args.skip_train = True


@contextmanager
def requiring_an_update(args: Namespace) -> Iterator[None]:
    """Around Megatron's loop: a whole run fails if the optimizer skipped each of its steps."""
    train_step = training.train_step
    skipped: dict[int, bool] = {}

    def counted(*more: Any, **kwargs: Any) -> Any:
        result = train_step(*more, **kwargs)
        skipped[kwargs["iteration"]] = result[1]
        return result

    with swapped(training, train_step=counted):
        yield
    if 0 in skipped and all(skipped.values()):
        raise AdapterError(
            f"All {len(skipped)} steps overflowed and were skipped, so no weight has changed. "
            "Lower --initial-loss-scale or --loss-scale, or train in --bf16."
        )
