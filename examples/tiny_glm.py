"""A tiny GLM-4 MoE with random weights, and a task that it can learn: the larger of two digits.

`python examples/tiny_glm.py FOLDER` writes `model`, `prompts.jsonl` and `eval.jsonl` there.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

DIGITS = [str(digit) for digit in range(10)]
WORDS = ["<eos>", "<user>", "<assistant>", "</think>", "max", *DIGITS]
WORDS += [f"\\boxed{{{digit}}}" for digit in DIGITS]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SIZES = {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "vocab_size": len(WORDS),  # Odd, so that tensor parallelism pads it.
    "max_position_embeddings": 64,
    "attention_bias": True,
    "use_qk_norm": True,
    "routed_scaling_factor": 2.5,
    "rope_theta": 1e6,
    "eos_token_id": 0,
    "pad_token_id": None,
}


def glm(
    folder: Path,
    dtype: torch.dtype = torch.float32,
    std: float = 0.1,
    has_draft: bool = False,
    **entries: Any,
) -> Path:
    """With `has_draft`, the checkpoint has a prediction layer too, as the published ones do."""
    torch.manual_seed(0)
    sizes = SIZES | entries
    layers = sizes["num_hidden_layers"]
    config = AutoConfig.for_model("glm4_moe", **sizes | {"num_hidden_layers": layers + has_draft})
    model = AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        tensor.normal_(float("norm" in name), std)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    if has_draft:
        hidden, last = sizes["hidden_size"], f"model.layers.{layers}"
        own = {name: torch.randn(hidden) for name in ("enorm", "hnorm", "shared_head.norm")}
        own["eh_proj"] = torch.randn(hidden, 2 * hidden)
        tensors |= {f"{last}.{name}.weight": x for name, x in own.items()}
    tensors = {n: x if "e_score" in n else x.to(dtype) for n, x in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    written = json.loads((folder / "config.json").read_text())
    written |= {"num_hidden_layers": layers, "num_nextn_predict_layers": int(has_draft)}
    written["dtype"] = str(dtype).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(written))
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder: Path) -> None:
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="max"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(folder)


def write_task(path: Path, step: int = 1) -> Path:
    pairs = [(a, b) for a in DIGITS for b in DIGITS][::step]
    rows = [{"prompt": f"max {a} {b}", "label": max(a, b)} for a, b in pairs]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


if __name__ == "__main__":
    logging.disable_progress_bar()
    root = Path(sys.argv[1])
    glm(root / "model", torch.bfloat16, std=0.05)
    write_task(root / "prompts.jsonl")
    write_task(root / "eval.jsonl", 7)
