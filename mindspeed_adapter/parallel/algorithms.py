"""The algorithms of context parallelism, by MindSpeed's names and by Megatron's."""

from collections.abc import Iterator
from typing import Any

from mindspeed_adapter.messages import nearest_multiples

CP, ALGO, DEGREE = "--context-parallel-size", "--context-parallel-algo", "--ulysses-degree-in-cp"
MAMBA_ALGO = "mamba_cp_algo"
# MindSpeed's names, and upstream's `cp_comm_type` for each.
ALGORITHMS = {
    "megatron_cp_algo": "p2p",
    "ulysses_cp_algo": "a2a",
    "hybrid_cp_algo": "a2a+p2p",
    "kvallgather_cp_algo": "all_gather",
    MAMBA_ALGO: "a2a",
}


def comm_type(config: Any, of_layer: str | None) -> str:
    """The algorithm under upstream's name, for a layer whose `cp_comm_type` is `of_layer`."""
    name = ALGORITHMS.get(config.context_parallel_algo) or of_layer or "p2p"
    return "all_gather" if name == "allgather" else name  # Upstream documents both spellings.


def ulysses_degree(config: Any, kind: str) -> int:
    """How many ranks share out the heads. 0 if the hybrid was not told."""
    if kind == "a2a+p2p":
        return config.ulysses_degree_in_cp or (config.hierarchical_context_parallel_sizes or [0])[0]
    return config.context_parallel_size if kind == "a2a" else 1


def check_degree(config: Any, degree: int) -> Iterator[str]:
    cp, tp = config.context_parallel_size, config.tensor_model_parallel_size
    heads, levels = config.num_attention_heads, config.hierarchical_context_parallel_sizes
    fitting = [str(n) for n in range(1, cp + 1) if cp % n == 0 and heads % (n * tp) == 0]
    choices = f"{DEGREE} {' or '.join(fitting or ['1'])}"
    if degree < 1 or cp % degree:
        yield f"The hybrid needs a {DEGREE} that divides {CP} {cp}. Use {choices}."
    elif levels and config.ulysses_degree_in_cp not in (None, levels[0]):
        yield f"{DEGREE} and --hierarchical-context-parallel-sizes disagree. Pass only one."
    elif degree > 1 and heads % (degree * tp):
        other = f"{ALGO} hybrid_cp_algo with {choices}"
        yield (
            f"--num-attention-heads {heads} does not divide among {degree} Ulysses ranks x {tp} "
            f"tensor-parallel ranks. Use {nearest_multiples(heads, degree * tp)} heads, or "
            f"{'fewer ranks' if config.context_parallel_algo == MAMBA_ALGO else other}."
        )
