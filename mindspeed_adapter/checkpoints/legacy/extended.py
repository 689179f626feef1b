"""MindSpeed's checkpoints for `--moe-tp-extend-ep`.

Rank folder (t, e) holds the whole experts of our expert-parallel rank e * TP + t. Without the flag
it holds slices of TP times as many. Stacked, the two have one shape, so no later check can tell.
"""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron.core import mpu

from mindspeed_adapter.errors import AdapterError

FLAG = "--moe-tp-extend-ep"

# The iteration folders that `locate` found to be numbered in MindSpeed's way.
FOLDERS: set[Path] = set()


def rank_file(name: Callable[..., str]) -> str:
    """`name` is a call of Megatron's `get_checkpoint_name`."""
    path = name()
    if Path(path).parent.parent not in FOLDERS:
        return path
    tp = mpu.get_tensor_model_parallel_world_size()
    ep, rank = mpu.get_expert_model_parallel_world_size(), mpu.get_expert_model_parallel_rank()
    return name(expert_parallel=ep > tp, expert_rank=rank // tp)


def check_stacks(path: str, saved: Any, args: Namespace) -> None:
    """Refuse a rank file's stacked experts, unless they are known to lie as this run reads them."""
    tp, is_read_so = args.tensor_model_parallel_size, Path(path).parent.parent in FOLDERS
    was_given, problem = getattr(saved, "moe_tp_extend_ep", False), None
    dispatcher = getattr(saved, "moe_token_dispatcher_type", "alltoall_seq")
    if tp == 1:
        return
    if saved is None:
        if args.expert_tensor_parallel_size > 1 and not args.states_expert_layout:
            problem = (
                f"does not say how its experts lie. If it was converted with {FLAG}, pass that. "
                f"Otherwise pass --expert-tensor-parallel-size {tp}"
            )
    elif was_given and dispatcher != "alltoall_seq":
        problem = (
            f"was saved with {FLAG} and the {dispatcher} dispatcher, so how its experts lie is "
            "unknown. Convert it to Hugging Face's format with MindSpeed-LLM, and load that"
        )
    elif was_given != is_read_so:
        made, remedy = ("with", "Pass that flag") if was_given else ("without", "Remove the flag")
        problem = f"was made {made} {FLAG}. {remedy}, and use the EP that it was made for"
    if problem:
        raise AdapterError(f"The checkpoint {Path(path).parents[1]} {problem}.")


def check_export(settings: Namespace, width: int) -> None:
    """The same for an export, which would take the stacks for experts of `width` channels."""
    if width == settings.moe_ffn_hidden_size:  # Whole experts, which the shapes vouch for.
        return
    if getattr(settings, "moe_tp_extend_ep", "tensor_model_parallel_size" not in settings):
        raise AdapterError(
            f"The checkpoint was made with {FLAG}, or does not say. Load it in a training run, "
            "save it from there, and export that."
        )
