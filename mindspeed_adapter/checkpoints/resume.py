"""Whether a checkpoint's optimizer and random state can serve this run."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from megatron.core import mpu, tensor_parallel
from megatron.core.optimizer import DistributedOptimizer

from mindspeed_adapter.checkpoints.integrity import verify_archive
from mindspeed_adapter.checkpoints.legacy.experts import is_grouped
from mindspeed_adapter.checkpoints.legacy.latent import has_fused_latents
from mindspeed_adapter.checkpoints.names import CONVOLUTION, local_name, weight_names
from mindspeed_adapter.checkpoints.pickles import load_file, require_whole, unread_problems
from mindspeed_adapter.checkpoints.ranks import gather
from mindspeed_adapter.errors import AdapterError, raise_problems
from mindspeed_adapter.messages import log_rank_0, script_flag

WEIGHTS_ONLY = "Pass --no-load-optim to load the weights alone."
RESEED = "Pass --no-load-rng."
RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"
RATES = ("max_lr", "min_lr")
KINDS = ("wd_mult", "lr_mult", "is_expert_parallel", "is_decoupled_lr")
ADAM = {"betas": (0.9, 0.999), "eps": 1e-8}  # The flags' defaults.
OTHER_ORDER = (
    "Its optimizer state is stored by position, and Transformer Engine's layers order their "
    "weights differently from the local ones."
)


def check_rank_file(state: dict[str, Any], path: str, args: Namespace, chunks: list) -> None:
    """For a `torch` checkpoint, before its weights are renamed."""
    problems = []
    if not args.no_load_optim:
        saved = state.get("args")
        stored = weight_names(state)
        own = [key for chunk in chunks for key in chunk.state_dict()]
        problem = None
        if "optimizer" not in state and "opt_param_scheduler" not in state:
            problem = "It has no optimizer state."
        elif has_fused_latents(stored, args):
            problem = "Its optimizer state follows MindSpeed-LLM's fused MLA projections."
        elif any(CONVOLUTION in key or ".default." in key for key in stored):
            problem = "Its optimizer state follows MindSpeed-LLM's Mamba or LoRA modules."
        elif _has_fused_norms(stored) != _has_fused_norms(own):
            problem = OTHER_ORDER
        elif any(map(is_grouped, stored)) != any(map(is_grouped, own)):
            problem = "Its optimizer state follows another layout of grouped experts."
        if problem := problem or _other_optimizer(saved, args):
            problems.append(f"{path} cannot be resumed. {problem} {WEIGHTS_ONLY}")
        elif args.use_distributed_optimizer and mpu.get_data_parallel_rank(True) == 0:
            shards = Path(path).with_name("distrib_optim.pt")
            require_whole(shards)
            verify_archive(shards)
            problems += unread_problems(load_file(shards), shards, WEIGHTS_ONLY)
        problems += unread_problems({"optimizer": state.get("optimizer")}, path, WEIGHTS_ONLY)
    if not args.no_load_rng:
        if "rng_state" not in state:
            problems.append(f"{path} has no random state. {RESEED}")
        problems += unread_problems({"rng_state": state.get("rng_state")}, path, RESEED)
    raise_problems(problems)


def check_common_state(state: dict[str, Any], path: str, args: Namespace) -> None:
    """For a `torch_dist` checkpoint, before any tensor is read."""
    saved = state.get("args")
    if args.no_load_optim or saved is None:
        return
    sharding = (state.get("content_metadata") or {}).get("distrib_optim_sharding_type")
    is_flat = sharding not in (None, *DistributedOptimizer.checkpoint_fully_reshardable_formats)
    problem = None
    if getattr(saved, "no_save_optim", False):
        problem = "It has no optimizer state."
    elif is_flat and _layout(saved) != _layout(args):
        problem = (
            f"It was saved at {_layout(saved)} and this run has {_layout(args)}. To change the "
            f"layout, first resume under the old one and save with {RESHARDABLE}."
        )
    elif _has_expert_optimizer(saved) != _has_expert_optimizer(args):
        problem = (
            "Experts have an optimizer of their own only with EP above 1 or their own TP size, "
            "and that differs between the checkpoint and this run."
        )
    elif is_flat and _uses_te(saved) != _uses_te(args):
        problem = f"{OTHER_ORDER} Save it with {RESHARDABLE}."
    elif is_flat or (args.use_distributed_optimizer and sharding is None):
        problem = _other_optimizer(saved, args)
    if problem:
        raise AdapterError(f"{path} cannot be resumed. {problem} {WEIGHTS_ONLY}")


def _has_fused_norms(keys: list[str]) -> bool:
    return any(local_name(key) != key for key in keys)


def _uses_te(args: Any) -> bool:
    is_asked = args.transformer_impl == "transformer_engine"
    return getattr(args, "has_te_layout", is_asked and not getattr(args, "without_te", False))


def record_layout(chunks: list, args: Namespace) -> None:
    """A `--spec` may name Transformer Engine's layers under any flags. A collective."""
    names = [name for chunk in chunks for name, _ in chunk.named_parameters()]
    args.has_te_layout = any(gather(any(".layer_norm_" in x or is_grouped(x) for x in names)))


def _has_expert_optimizer(args: Any) -> bool:
    if not getattr(args, "num_experts", None):
        return False
    has_own_tp = args.expert_tensor_parallel_size != args.tensor_model_parallel_size
    return args.expert_model_parallel_size > 1 or has_own_tp


def _layout(args: Any) -> str:
    sizes = {
        "TP": args.tensor_model_parallel_size,
        "PP": args.pipeline_model_parallel_size,
        "VPP": args.virtual_pipeline_model_parallel_size,
        "EP": args.expert_model_parallel_size,
    }
    words = [f"{k}{size}" for k, size in sizes.items() if (size or 1) > 1]
    return " ".join(words + ["DualPipeV"] * bool(vars(args).get("schedules_method"))) or "TP1 PP1"


def _other_optimizer(saved: Any, args: Namespace) -> str | None:
    was_distributed = getattr(saved, "use_distributed_optimizer", args.use_distributed_optimizer)
    if was_distributed == args.use_distributed_optimizer:
        return None
    return f"It was saved {'with' if was_distributed else 'without'} --use-distributed-optimizer."


def fit_random_state(state: dict[str, Any]) -> None:
    """The CPU's generator is a Mersenne Twister and a device's is Philox: neither takes the
    other's state. Such generators keep the state that --seed gave them.
    """
    own = torch.cuda.get_rng_state()
    foreign = [s for s in state.get("rng_state") or () if s["cuda_rng_state"].shape != own.shape]
    for stored in foreign:
        stored["cuda_rng_state"] = own
        stored["rng_tracker_states"] = tensor_parallel.get_cuda_rng_tracker().get_states()
    if foreign:
        log_rank_0(
            "the checkpoint's random state is another platform's, so dropout "
            "starts again from --seed."
        )


def check_main_params(state: dict[str, Any], folder: str) -> None:
    """Under this flag MindSpeed saves rearranged bytes, which would load as noise."""
    saved = state.get("args")
    is_ours = hasattr(saved, "saves_ordinary_masters")
    if "optimizer" in state and getattr(saved, "reuse_fp32_param", False) and not is_ours:
        raise AdapterError(
            f"MindSpeed wrote {folder} with --reuse-fp32-param, so its optimizer state does not "
            f"hold fp32 main params. {WEIGHTS_ONLY}"
        )


def agree_on_rates(own: list[dict], saved: list[dict]) -> None:
    """Give a run's parameter groups and a checkpoint's the same rates, from whichever decides."""

    def paired(groups: list[dict], others: list[dict]) -> list[dict]:
        keys = (*KINDS, *RATES)
        taken = [[other.get(key) for key in keys] for other in others]
        # Within a kind, equal rates pair up, and then the rest in turn.
        return sorted(
            groups,
            key=lambda group: (
                str([group.get(key) for key in KINDS]),
                str(same) if (same := [group.get(key) for key in keys]) in taken else "",
            ),
        )

    for ours, theirs in zip(paired(own, saved), paired(saved, own), strict=False):
        differing = [key for key in RATES if key in theirs and ours.get(key) != theirs[key]]
        for key in differing if all(ours.get(x) == theirs.get(x) for x in KINDS) else ():
            if script_flag("override_opt_param_scheduler"):
                theirs[key] = ours[key]
            elif script_flag("use_checkpoint_opt_param_scheduler"):
                ours[key] = theirs[key]
            else:
                raise AdapterError(
                    f"The checkpoint's {key} is {theirs[key]}, and this run's is {ours.get(key)}. "
                    "For the run's, pass --override-opt_param-scheduler, and for the checkpoint's, "
                    "--use-checkpoint-opt_param-scheduler."
                )
        # Megatron would take these from the checkpoint, whatever the flags say.
        for key, default in ADAM.items():
            if key in theirs and ours.get(key, default) != default:
                theirs[key] = ours[key]
