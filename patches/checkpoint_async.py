"""`--async-save` writes from a thread, and a failed write ends every rank."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.patches.feature import Feature
from mindspeed_adapter.patching.signatures import by_name
from mindspeed_adapter.patching.swap import swapped

feature = Feature("checkpoint-async")

STRATEGIES = "megatron.core.dist_checkpointing.strategies"
RETIRE = "Megatron has a background writer that needs neither CUDA nor another package."

feature.flag(
    "--async-save",
    "A thread writes the checkpoint, with no further flag. It needs `--ckpt-format torch_dist`.",
)
for _flag in (
    "--use-persistent-ckpt-worker",
    "--async-strategy",
    "--async-ckpt-cpu-priority",
    "--async-ckpt-io-priority",
    "--async-ckpt-use-cpu-shm",
):
    feature.flag(_flag, "The writer is always a thread of its rank.", status="no-effect")


@feature.translate
def keep_async_save_on(args: Namespace) -> None:
    if args.async_save:
        args.use_persistent_ckpt_worker = True  # Without it, Megatron saves synchronously.
        args.async_strategy = "mcore"


@feature.check
def check_format(args: Namespace) -> Iterator[str]:
    if args.async_save and args.ckpt_format == "torch":
        yield (
            "--async-save cannot write --ckpt-format torch. Pass --ckpt-format torch_dist, "
            "which still loads `torch` checkpoints, or remove --async-save."
        )


@feature.replace(
    "megatron.training.async_utils:init_persistent_async_worker",
    "There is no writer process to start.",
    retire=RETIRE,
)
def start_no_process(*args: Any, **kwargs: Any) -> None:
    return None


@feature.replace(
    f"{STRATEGIES}.async_utils:AsyncCallsQueue._get_async_caller",
    "Megatron's writer process needs CUDA's shared memory, and its death hangs the job.",
    retire=RETIRE,
)
def write_from_a_thread(self: Any) -> Any:
    from mindspeed_adapter.checkpoints.writer import ThreadWriter

    return ThreadWriter()


@feature.replace(
    f"{STRATEGIES}.filesystem_async:get_write_results_queue",
    "Even a synchronous save spawns a process for this queue, which imports everything again.",
    retire=RETIRE,
)
def keep_results_in_process(mp_mode: str = "spawn") -> Any:
    from mindspeed_adapter.checkpoints.writer import Results

    return Results()


@feature.wrap(
    "megatron.core.dist_checkpointing.serialization:save",
    "Staging copies only device tensors, so the next step would change those on the host.",
    retire="Megatron's staging always copies.",
)
def stage_copies(original: Callable, *args: Any, **kwargs: Any) -> Any:
    import torch
    from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner

    if not by_name(original, *args, **kwargs).get("async_sharded_save"):
        return original(*args, **kwargs)
    resolve = MCoreSavePlanner.resolve_data

    def resolve_copy(planner: Any, item: Any) -> Any:
        data = resolve(planner, item)
        return data.detach().clone() if isinstance(data, torch.Tensor) and data.is_cpu else data

    with swapped(MCoreSavePlanner, resolve_data=resolve_copy):
        return original(*args, **kwargs)


@feature.wrap(
    f"{STRATEGIES}.filesystem_async:FileSystemWriterAsync.write_preloaded_data",
    "The cause of a failed write, such as a full disk, is lost on its way to the user.",
    retire="Megatron reports the cause.",
)
def keep_the_cause(original: Callable, *args: Any, **kwargs: Any) -> Any:
    from mindspeed_adapter.checkpoints.together import root_cause

    index, result = original(*args, **kwargs)
    if isinstance(result, Exception):
        raise root_cause(result)
    return index, result


@feature.wrap(
    f"{STRATEGIES}.async_utils:AsyncRequest.execute_sync",
    "A rank whose write fails must tell the others why.",
    retire="Megatron reports the cause.",
)
def fail_together(original: Callable, self: Any) -> None:
    from mindspeed_adapter.checkpoints.draft import FAILURE
    from mindspeed_adapter.checkpoints.together import together

    def write(*args: Any, **kwargs: Any) -> None:
        with together(FAILURE):
            if self.async_fn is not None:
                self.async_fn(*args, **kwargs)

    original(self._replace(async_fn=write))


@feature.wrap(
    f"{STRATEGIES}.torch",
    "Every save would advise a package that the adapter does not use.",
    retire=RETIRE,
    runs="import",
)
def drop_deprecation_warning(module: Any) -> None:
    module._logged_mcore_async_deprecation = True
