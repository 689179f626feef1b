"""Fused permutation of tokens, and all-to-all hidden behind the experts."""

import importlib.util
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.features import FOR_NPU, OFF_CUDA, WITHOUT_TE, Feature
from mindspeed_adapter.messages import dest_of, log_once
from mindspeed_adapter.patching.swap import swapped

feature = Feature(
    "dispatch", retire="Megatron's dispatchers fuse and overlap without Transformer Engine."
)

LAYER = "megatron.core.transformer.moe.moe_layer:MoELayer"
OVERLAP = "--moe-alltoall-overlap-comm"
STAGES = 4

feature.flag("--moe-permute-fusion", "Fused permute and unpermute, with one wait for the device.")
feature.toggle(
    "--use-fused-moe-token-permute-and-unpermute", "`--moe-permute-fusion`.", status="alias"
)
feature.toggle(
    "--moe-permutation-async-comm",
    "MindSpeed needs it before its other MoE flags, and these do not.",
    status="no-effect",
)
feature.toggle(
    OVERLAP,
    "Hide dispatch and combine behind the experts, in forward and backward. It includes "
    "`--moe-permute-fusion` and `--moe-shared-expert-overlap`.",
    config="model",
)
feature.flag(
    "--moe-alltoall-overlap-stages",
    f"The most stages that `{OVERLAP}` splits a layer into.",
    config="model",
    type=int,
    default=STAGES,
)
feature.toggle(
    "--moe-fb-overlap",
    "Under DualPipeV, hide one micro-batch's all-to-all behind another's forward or backward. "
    f"It includes `{OVERLAP}`, and under other schedules it is only that.",
    config="model",
)
feature.toggle(
    "--moe-allgather-overlap-comm",
    f"The `allgather` dispatcher hides nothing. `alltoall` with `{OVERLAP}` does.",
    status="no-effect",
)
feature.toggle(
    "--moe-zerc", "A token is sent once for each of its experts all the same.", status="no-effect"
)
feature.toggle(
    "--moe-unperm2-mem-optim",
    "Probabilities are applied inside the experts, so the combined rows are never kept.",
    status="no-effect",
)
feature.flag(
    "--moe-token-dispatcher-type",
    "`alltoall_seq` is `alltoall`. `flex` becomes that where DeepEP cannot run, and says so.",
    choices=("allgather", "alltoall", "alltoall_seq", "flex"),
    default="allgather",
)
feature.shadows["--moe-token-dispatcher-type"] = "It takes one more value."
feature.flag(
    "--moe-enable-deepep",
    "`--moe-token-dispatcher-type alltoall` where DeepEP cannot run, with a notice.",
    status="alias",
)


@feature.translate
def follow_dispatch_synonyms(args: Namespace) -> None:
    args.moe_permute_fusion |= args.use_fused_moe_token_permute_and_unpermute
    args.moe_alltoall_overlap_comm |= args.moe_fb_overlap
    if args.moe_token_dispatcher_type == "alltoall_seq":
        args.moe_token_dispatcher_type = "alltoall"


for _name in ("moe-grouped-gemm", "moe-permute-fusion"):
    feature.toggle(f"--no-{_name}", f"Leave `--{_name}` off. On an NPU it is on by default.")


@feature.translate
def choose_fast_experts(args: Namespace) -> None:
    """They change results only by rounding, and no checkpoint."""
    is_default = bool(args.num_experts) and FOR_NPU.holds()
    args.moe_grouped_gemm = (args.moe_grouped_gemm or is_default) and not args.no_moe_grouped_gemm
    args.moe_permute_fusion &= not args.no_moe_permute_fusion
    is_free = not (args.no_moe_permute_fusion or args.moe_pad_expert_input_to_capacity)
    is_typed = "--moe-token-dispatcher-type" in getattr(args, "typed_flags", ())
    if is_default and is_free and args.moe_token_dispatcher_type == "allgather" and not is_typed:
        args.moe_token_dispatcher_type = "alltoall"
    if is_default and is_free and args.moe_token_dispatcher_type != "allgather":
        args.moe_permute_fusion = True


@feature.check
def check_stages_are_read(args: Namespace) -> Iterator[str]:
    if args.moe_alltoall_overlap_stages != STAGES and not args.moe_alltoall_overlap_comm:
        yield f"--moe-alltoall-overlap-stages would have no effect. Add {OVERLAP}."


@feature.check
@feature.check_config
def check_overlap(settings: Any) -> Iterator[str]:
    if settings.moe_alltoall_overlap_stages < 1:
        yield "--moe-alltoall-overlap-stages must be at least 1."
    if settings.moe_alltoall_overlap_comm:
        typed = "--moe-fb-overlap" if getattr(settings, "moe_fb_overlap", False) else OVERLAP
        if not settings.moe_grouped_gemm:
            yield f"{typed} needs --moe-grouped-gemm. Add it."
        if settings.moe_token_dispatcher_type == "allgather" and not settings.moe_enable_deepep:
            yield f"{typed} needs --moe-token-dispatcher-type alltoall. Add it."
    if not WITHOUT_TE.holds():
        for flag in (OVERLAP, "--gemm-gradient-accumulation-fusion"):
            if getattr(settings, dest_of(flag)):
                yield f"{flag} does not work beside Transformer Engine. Remove the flag."


@feature.wrap(
    "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
    "It refuses fused permutation without Transformer Engine, and `flex` fails without DeepEP.",
)
def choose_dispatcher(original: Callable, self: Any) -> None:
    if (self.moe_token_dispatcher_type == "flex" or self.moe_enable_deepep) and not _has_flex(self):
        log_once("DeepEP cannot run here, so --moe-token-dispatcher-type is alltoall.")
        self.moe_token_dispatcher_type, self.moe_enable_deepep = "alltoall", False
        self.moe_flex_dispatcher_backend = "deepep"  # The default, which `alltoall` insists on.
    if not WITHOUT_TE.holds():
        return original()
    with swapped(self, moe_permute_fusion=False):
        original()
    if _is_staged(self) and (reason := _obstacle(self)):
        log_once(
            f"--moe-permute-fusion and {OVERLAP} are off: Megatron's dispatcher runs {reason}."
        )
        self.moe_permute_fusion = self.moe_alltoall_overlap_comm = False
    if self.moe_alltoall_overlap_comm and self.expert_model_parallel_size == 1:
        log_once(f"{OVERLAP} has nothing to hide at --expert-model-parallel-size 1.")


def _has_flex(config: Any) -> bool:
    is_deepep = config.moe_flex_dispatcher_backend == "deepep"
    return not OFF_CUDA.holds() and not (is_deepep and importlib.util.find_spec("deep_ep") is None)


def _is_staged(config: Any) -> bool:
    return config.moe_permute_fusion or config.moe_alltoall_overlap_comm


def _obstacle(config: Any) -> str | None:
    ranks = config.expert_model_parallel_size * config.expert_tensor_parallel_size
    if config.moe_token_dispatcher_type != "alltoall" and ranks > 1:
        return f"--moe-token-dispatcher-type {config.moe_token_dispatcher_type}"
    return "--moe-pad-expert-input-to-capacity" if config.moe_pad_expert_input_to_capacity else None


@feature.wrap(
    f"{LAYER}.__init__",
    "The dispatcher is not a submodule of the spec. Megatron's runs the shared expert on a stream "
    "that does not wait for its gate's weight, and frees gradients under it.",
    when=WITHOUT_TE,
)
def build_dispatcher(original: Callable, self: Any, config: Any) -> None:
    if not _is_staged(config):
        if config.moe_shared_expert_overlap:
            log_once("--moe-shared-expert-overlap is off: it needs --moe-permute-fusion.")
            config.moe_shared_expert_overlap = False
        return original()
    from megatron.core.transformer.moe import moe_layer

    from mindspeed_adapter.layers.dispatcher import StagedDispatcher

    with (
        swapped(moe_layer, MoEAlltoAllTokenDispatcher=StagedDispatcher),
        # Upstream's overlap takes the shared expert apart. Ours only chooses when it runs.
        swapped(config, moe_token_dispatcher_type="alltoall", moe_shared_expert_overlap=False),
    ):
        original()
    self.token_dispatcher.adopt(self)


@feature.wrap(
    f"{LAYER}.routed_experts_compute",
    "Dispatch, experts and combine interleave, so they run as one step.",
    when=WITHOUT_TE,
)
def run_stages(original: Callable, self: Any, hidden_states: Any, probs: Any) -> tuple:
    from mindspeed_adapter.layers.dispatcher import StagedDispatcher

    if isinstance(self.token_dispatcher, StagedDispatcher):
        return self.token_dispatcher.run(self, hidden_states, *probs), None
    return original()
