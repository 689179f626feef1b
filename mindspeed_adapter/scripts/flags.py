"""A script's launch flags, and the same flags with small sizes and few ranks."""

import math
import re
from pathlib import Path

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.scripts.shell import LONGEST, commands

Flags = dict[str, list[str]]

MAINS = {"pretrain_gpt": "main", "posttrain_gpt": "posttrain", "pretrain_mamba": "pretrain_mamba"}
LAUNCHER = re.compile(rf"(?:.*/|mindspeed_adapter\.)?({'|'.join(MAINS)})(?:\.py)?")
STEPS, LAYERS, VOCABULARY = 2, 4, 1024
# The most that each may be. Widths are whole blocks of MXFP8 on a rank.
LIMITS = {
    0: "num-workers",
    1: """eval-iters first-k-dense-replace lr-warmup-iters n-hash-layers workers
        num-layers-per-virtual-pipeline-stage recompute-num-layers recompute-norm-num-layers
        recompute-activation-function-num-layers moe-zero-memory-num-layers profile-step-start
        index-skip-topk-offset decoder-first-pipeline-num-layers""",
    2: """tensor-model-parallel-size pipeline-model-parallel-size context-parallel-size
        expert-model-parallel-size expert-tensor-parallel-size ulysses-degree-in-cp tp-x tp-y
        num-virtual-stages-per-pipeline-rank micro-batch-size n-shared-experts moe-router-num-groups
        full-attention-interval index-topk-freq o-groups mamba-num-groups profile-step-end
        moe-router-topk""",
    3: "decoder-last-pipeline-num-layers",
    4: "num-query-groups num-zero-experts linear-num-key-heads index-n-heads",
    8: "num-attention-heads num-experts linear-num-value-heads",
    16: """kv-channels qk-pos-emb-head-dim linear-key-head-dim linear-value-head-dim mamba-head-dim
        mamba-state-dim mamba-chunk-size index-topk interleave-sliding-window sliding-window
        sliding-window-size qk-head-dim v-head-dim""",
    32: "q-lora-rank kv-lora-rank o-lora-rank index-head-dim fix-sub-seq-length",
    64: """moe-ffn-hidden-size moe-intermediate-size moe-shared-expert-intermediate-size
        loss-chunk-size""",
    128: "hidden-size ffn-hidden-size seq-length",
    VOCABULARY: "vocab-size padded-vocab-size make-vocab-size-divisible-by",
}


def read_launch(path: Path) -> tuple[str, Flags] | None:
    """A script's first launcher and its flags, if it trains."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(LONGEST + 1)
    for words in commands(text) if re.search("|".join(MAINS), text) else ():
        found = [(at, x[1]) for at, word in enumerate(words) if (x := LAUNCHER.fullmatch(word))]
        if not (found and re.search(r"(torchrun|msrun|python[\d.]*)$", words[0])):
            continue
        flags: Flags = {}
        for word in words[found[0][0] + 1 :]:
            if word.startswith("--"):
                name, *values = word[2:].split("=", 1)
                flags.pop(name, None)  # The last one wins, at its own place.
                flags[name] = values
            elif flags:
                values.append(word)
            else:
                raise AdapterError(f"{word} stands before the first flag. Remove it.")
        return found[0][1], flags
    return None


def as_words(flags: Flags) -> list[str]:
    return [word for name, values in flags.items() for word in (f"--{name}", *values)]


def size(flags: Flags, name: str, default: int = 1) -> int:
    """Megatron's parser is left to refuse a value that is no number."""
    text = " ".join(flags.get(name, ()))
    return int(text) if re.fullmatch(r"[1-9]\d{0,17}", text) else default


def fewest_ranks(flags: Flags) -> tuple[int, int]:
    """The least world size that fits the layout, and its data-parallel size."""
    names = ("tensor-model", "pipeline-model", "context", "expert-model")
    tp, pp, cp, ep = (size(flags, f"{name}-parallel-size") for name in names)
    of_experts = ep * size(flags, "expert-tensor-parallel-size", tp)
    stage = math.lcm(tp * cp, of_experts if "num-experts" in flags else 1)
    return pp * stage, stage // (tp * cp)


def shrink(given: Flags) -> Flags:
    """Only numbers change, so that each feature and each kind of parallelism stays on."""
    limits = {name: most for most, names in LIMITS.items() for name in names.split()}
    limits |= {"train-iters": STEPS, "lr-decay-iters": STEPS, "num-layers": LAYERS}
    is_chunked = (
        size(given, "num-layers-per-virtual-pipeline-stage") > 1 or "schedules-method" in given
    )
    if "noop-layers" in given and is_chunked:  # An empty layer must not become an empty chunk.
        limits |= {"num-layers": 2 * LAYERS, "num-layers-per-virtual-pipeline-stage": 2}
    if "tp-2d" in given:
        limits["tensor-model-parallel-size"] = 4
    if given.get("context-parallel-algo") == ["hybrid_cp_algo"] or "cp-window-size" in given:
        limits["context-parallel-size"] = 4
    if "kv-compress" in given:  # Its heads include their rotary channels.
        limits["qk-head-dim"] = 32
    flags = given | {name: [str(x)] for name, x in limits.items() if size(given, name, 0) > x}

    def change(name: str, *values: object) -> None:
        flags.update({name: list(map(str, values))} if name in given else {})

    if size(given, "num-query-groups") == size(given, "num-attention-heads"):
        change("num-query-groups", size(flags, "num-attention-heads"))
    groups, kept = size(flags, "moe-router-num-groups"), size(given, "moe-router-group-topk")
    change("moe-router-group-topk", groups if kept == size(given, "moe-router-num-groups") else 1)
    layers, stages = size(flags, "num-layers"), size(flags, "pipeline-model-parallel-size")
    if layers < size(given, "num-layers"):
        has_first = "0" in "".join(given.get("noop-layers", ())).split(",")
        change("noop-layers", f"{'0,' * has_first}{layers - 1}")
        # A stage must start at a layer that has an indexer.
        first = 2 if "index-topk-freq" in given else 1
        change("num-layer-list", f"{first},{layers - first}" if stages > 1 else layers)
        change("compress-ratios", *given.get("compress-ratios", [])[:layers])
    width = size(flags, "hidden-size") // size(flags, "num-attention-heads")
    for name in ("long-factor", "short-factor"):
        factors = "".join(given.get(name, ())).split(",")
        change(name, ",".join(factors[: size(flags, "kv-channels", width) // 2]))
    # Two micro-batches a stage are enough for every schedule.
    samples = 2 * stages * size(flags, "micro-batch-size") * fewest_ranks(flags)[1]
    change("global-batch-size", samples)
    return flags
