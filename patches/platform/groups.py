"""Process groups: doing without gloo's, and how gloo and HCCL run each."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from mindspeed_adapter.features import OFF_CUDA, ON_NPU, Feature
from mindspeed_adapter.patching.swap import swapped

feature = Feature("groups")

NO_GLOO = "Megatron's `torch` checkpoints need no gloo."
WORLD = "default_group"
# The names under which Megatron asks for a group's options.
GROUPS = f"""
    {WORLD} dp dp_cp intra_dp_cp cp hcp mp tp pp embd pos_embd tp_dp_cp tp_dp tp_cp
    ep ep_tp tp_ep_mp tp_ep_pp ep_dp intra_ep_dp inter_ep_dp intra_dist_opt_instance
""".split()

feature.toggle(
    "--disable-gloo-group",
    "Make no gloo groups, as `--disable-gloo-process-groups`, but with `--ckpt-format torch` too.",
)
feature.flag(
    "--hccl-op-mode",
    "HCCL's `hccl_op_expansion_mode` by group, as in `cp:2;ep:2`. No effect off an NPU.",
    default="",
)


def op_modes(text: str) -> dict[str, str]:
    pairs = (each.partition(":") for each in re.findall(r"[^;,]+", text.replace(" ", "")))
    return {group: mode for group, _, mode in pairs}


@feature.check
def check(args: Any) -> Iterator[str]:
    for group, mode in op_modes(args.hccl_op_mode).items():
        if group not in GROUPS or not mode.isdecimal():
            yield (
                f"--hccl-op-mode has '{group}:{mode}'. Write GROUP:NUMBER;GROUP:NUMBER, with "
                f"groups from {', '.join(GROUPS)}."
            )
    if args.disable_gloo_group and args.distrib_optim_fully_reshardable_mem_efficient:
        yield (
            "--distrib-optim-fully-reshardable-mem-efficient gathers over gloo. Remove it, or "
            "--disable-gloo-group."
        )


@feature.wrap(
    "megatron.training.arguments:validate_args",
    "It refuses to drop gloo's groups under `--ckpt-format torch`, so they are dropped after it.",
    retire=NO_GLOO,
)
def drop_gloo_groups(original: Callable, args: Any) -> Any:
    result = original()
    if args.disable_gloo_group:
        args.use_gloo_process_groups = False
    return result


@feature.wrap(
    "torch:distributed.ProcessGroupGloo.__init__",
    "A group's two threads note their last work without a lock, so overlapped collectives can "
    "corrupt the heap. It gets one thread.",
    retire="torch locks that status.",
    when=OFF_CUDA,
)
def use_one_gloo_thread(original: Callable, self: Any, *args: Any, **kwargs: Any) -> None:
    import torch.distributed as dist

    if "timeout" not in kwargs:  # torch names it, and the call below does not.
        return original(self, *args, **kwargs)
    # Only torch's own choice of options follows GLOO_SOCKET_IFNAME.
    timeout = kwargs.pop("timeout")
    more = {name: kwargs.pop(name) for name in kwargs.keys() - {"store", "rank", "size"}}
    options: Any = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timeout, **more).options
    options._threads = 1
    return original(self, *args, **kwargs, options=options)


def exchange_over_devices(original: Callable, self: Any) -> Any:
    import torch.distributed as dist

    from mindspeed_adapter.parallel import staged

    if self.is_stub_optimizer or self.data_parallel_group_gloo is not None:
        return original()
    with (
        swapped(self, data_parallel_group_gloo=self.data_parallel_group),
        swapped(dist, gather=staged.gather, scatter=staged.scatter),
    ):
        return original()


for _method in ("get_parameter_state_dp_zero", "load_parameter_state_from_dp_zero"):
    feature.wrap(
        f"megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.{_method}",
        "Optimizer state in the `torch` format is sent between hosts over gloo only.",
        retire=NO_GLOO,
    )(exchange_over_devices)


@feature.wrap(
    "megatron.training.initialize:_initialize_distributed",
    "Group options come only from a file, and the default group takes none.",
    retire="Megatron takes group options as arguments.",
    when=ON_NPU,
)
def set_op_modes(original: Callable) -> Any:
    import torch.distributed as dist
    from megatron.core import parallel_state
    from megatron.training import get_args

    modes, options_of = op_modes(get_args().hccl_op_mode), parallel_state.get_nccl_options

    def with_mode(group: str, settings: dict[str, dict]) -> Any:
        if group in modes:
            mode = {"hccl_op_expansion_mode": int(modes[group])}
            settings = {group: settings.get(group, {}) | mode}
        return options_of(group, settings)

    start = partial(dist.init_process_group, pg_options=with_mode(WORLD, {}))
    with (
        swapped(parallel_state, get_nccl_options=with_mode),
        swapped(dist, init_process_group=start),
    ):
        return original()
