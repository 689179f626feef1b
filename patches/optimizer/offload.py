"""Optimizer state on the host, or in bf16: the precision-aware optimizer and what builds on it."""

from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.errors import raise_problems
from mindspeed_adapter.features import WITHOUT_TE, WITHOUT_TE_OR_APEX, Feature
from mindspeed_adapter.messages import flag_of, log_rank_0
from mindspeed_adapter.patching.swap import swapped

feature = Feature(
    "offload", retire="Megatron's precision-aware optimizer needs no Transformer Engine."
)

USERS = ("swap_optimizer", "optimizer_cpu_offload", "use_precision_aware_optimizer")
# Transformer Engine stores the other dtypes with a scale for each tensor.
DTYPES = {
    "main_params_dtype": ("fp32",),
    "exp_avg_dtype": ("fp32", "bf16"),
    "exp_avg_sq_dtype": ("fp32", "bf16"),
}
# Flags that only `--optimizer-cpu-offload` reads, with their arguments and defaults.
OFFLOAD_OPTIONS = {
    "--optimizer-offload-fraction": ("optimizer_offload_fraction", 1),
    "--overlap-cpu-optimizer-d2h-h2d": ("overlap_cpu_optimizer_d2h_h2d", False),
    "--no-pin-cpu-grads": ("pin_cpu_grads", True),
    "--no-pin-cpu-params": ("pin_cpu_params", True),
}
SWAP_TIMES = 16
SHORT = {"torch.float32": "fp32", "torch.bfloat16": "bf16"}

for _name, _note in {
    "--use-precision-aware-optimizer": "Needs no Transformer Engine. Main params are whole fp32.",
    "--optimizer-cpu-offload": "Main params and moments stay on the host, which updates them.",
    "--overlap-cpu-optimizer-d2h-h2d": "Pieces are sent while the host updates another.",
    "--exp-avg-dtype": "`fp32` or `bf16`. The update and checkpoints are fp32.",
    "--exp-avg-sq-dtype": "`fp32` or `bf16`. The update and checkpoints are fp32.",
}.items():
    feature.flag(_name, _note)
feature.flag(
    "--main-params-dtype fp16",
    "It needs Transformer Engine's scaled storage. `--reuse-fp32-param` saves as much.",
    status="refused",
)
feature.flag(
    "--use-torch-optimizer-for-cpu-offload",
    "The host runs torch's AdamW kernel either way, as upstream's does.",
    status="no-effect",
)
feature.toggle(
    "--swap-optimizer",
    "Main params and moments stay on the host, and visit the device in pieces to be updated.",
    config="optimizer",
)
feature.flag(
    "--swap-optimizer-times",
    "With `--swap-optimizer`, at most one part in this many of the state is on the device.",
    config="optimizer",
    type=int,
    default=SWAP_TIMES,
)
feature.toggle(
    "--o2-optimizer",
    "`--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16`.",
    status="alias",
)
feature.toggle(
    "--o2-gradient",
    "`--grad-reduce-in-bf16`: gradients are accumulated and reduced in bf16.",
    status="alias",
)


def _dtype(settings: Any, name: str) -> str:
    """Megatron's validation turns these from words into torch's dtypes."""
    dtype = str(getattr(settings, name))
    return SHORT.get(dtype, dtype)


@feature.translate
def translate_o2(args: Any) -> None:
    if args.o2_optimizer:
        if args.reuse_fp32_param:
            log_rank_0("--reuse-fp32-param has no effect: --o2-optimizer keeps whole main params.")
        args.use_precision_aware_optimizer, args.reuse_fp32_param = True, False
        for name in ("exp_avg_dtype", "exp_avg_sq_dtype"):
            if _dtype(args, name) == "fp32":  # Any other was asked for, and is checked below.
                setattr(args, name, "bf16")
    if args.o2_gradient and args.bf16:
        args.grad_reduce_in_bf16 = True


@feature.check
def check_o2_gradient(args: Any) -> Iterator[str]:
    if args.o2_gradient and not args.bf16:
        yield "--o2-gradient keeps gradients in bf16. Add --bf16, or remove the flag."


@feature.check
def check_options_are_read(args: Any) -> Iterator[str]:
    given = [flag for flag, (dest, usual) in OFFLOAD_OPTIONS.items() if vars(args)[dest] != usual]
    if given and not args.optimizer_cpu_offload:
        yield f"{', '.join(given)} would have no effect. Add --optimizer-cpu-offload."
    if args.swap_optimizer_times != SWAP_TIMES and not args.swap_optimizer:
        yield "--swap-optimizer-times would have no effect. Add --swap-optimizer."
    # Megatron says so only once the model has been built.
    narrow = [name for name in (*DTYPES, "main_grads_dtype") if _dtype(args, name) != "fp32"]
    if narrow and not any(getattr(args, name) for name in USERS):
        flags = ", ".join(flag_of(name) for name in narrow)
        yield f"{flags} must be fp32 without --use-precision-aware-optimizer. Add it."


@feature.check
def check(settings: Any) -> Iterator[str]:
    """`settings` is the arguments, or an `OptimizerConfig`."""
    user = next((name for name in ("o2_optimizer", *USERS) if getattr(settings, name, False)), None)
    if user is None:
        return
    flag = flag_of(user)
    if not WITHOUT_TE_OR_APEX.holds():
        if settings.swap_optimizer:
            yield (
                "--swap-optimizer needs the adapter's Adam, and Transformer Engine or Apex has "
                "supplied its own. Use --optimizer-cpu-offload."
            )
        return
    if settings.optimizer != "adam" or not settings.use_distributed_optimizer:
        yield f"{flag} needs --optimizer adam and --use-distributed-optimizer. Pass both."
    if settings.swap_optimizer and settings.optimizer_cpu_offload:
        yield (
            "--swap-optimizer updates on the device, and --optimizer-cpu-offload on the host. "
            "Remove one of the two."
        )
    if settings.swap_optimizer_times < 1:
        yield f"--swap-optimizer-times is {settings.swap_optimizer_times}. It must be at least 1."
    if not 0 <= (fraction := settings.optimizer_offload_fraction) <= 1:
        yield f"--optimizer-offload-fraction is {fraction}. It must be between 0 and 1."
    if settings.fp16 and not getattr(settings, "accumulate_allreduce_grads_in_fp32", True):
        yield (
            f"{flag} unscales gradients in place, where fp16 would lose the small ones. "
            "Add --accumulate-allreduce-grads-in-fp32."
        )
    if getattr(settings, "ckpt_convert_update_legacy_dist_opt_format", False):
        yield (
            "Converting a legacy checkpoint writes main params directly. Convert it without "
            f"{flag}."
        )
    for name, allowed in DTYPES.items():
        if (dtype := _dtype(settings, name)) not in allowed:
            yield (
                f"{flag_of(name)} {dtype} needs Transformer Engine's scaled storage. "
                f"Use {' or '.join(allowed)}."
            )


@feature.wrap(
    "megatron.core.optimizer.optimizer_config:OptimizerConfig.__post_init__",
    "It accepts the precision-aware optimizer only with Transformer Engine, or with offloading.",
)
def accept_without_te(original: Callable, self: Any) -> None:
    from megatron.core.optimizer import optimizer_config

    raise_problems(list(check(self)))
    if WITHOUT_TE.holds():
        self.fp8_recipe = None  # It would prepare for FP8 parameters, and there are none.
    if not (WITHOUT_TE_OR_APEX.holds() and any(getattr(self, name) for name in USERS)):
        return original()
    self.use_precision_aware_optimizer = True
    with (
        swapped(self, optimizer_cpu_offload=True),
        swapped(optimizer_config, is_te_min_version=lambda version: False),
    ):
        return original()


@feature.wrap(
    "megatron.training.utils.common_utils:_get_param_data",
    "--log-params-norm reads the main params together, and some may be on the host.",
)
def norm_of_offloaded_param(original: Callable, param: Any) -> tuple[Any, bool]:
    data, is_sharded = original()
    if data is not None and data.device != param.device:
        data = data.norm().view(1).to(param.device)
    return data, is_sharded
