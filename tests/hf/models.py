"""Small models that transformers itself writes, and ways to hold ours to them."""

import json
import sys

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from mindspeed_adapter import cli
from mindspeed_adapter.patching import wrap
from tests.support.ranks import run_ranks
from tests.support.training import words

VOCAB, LENGTH = 520, 24
SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-3,
    "rope_theta": 50.0,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 5.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 6.0,
    "original_max_position_embeddings": 48,
}
KINDS = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}),
    "biased": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "num_key_value_heads": 1,
            "rope_scaling": {"rope_type": "linear", "factor": 2.5},
        },
    ),
    "mistral": ("mistral", {"sliding_window": 5, "head_dim": 12}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16}),
}
RUN = f"""
    --seq-length {LENGTH} --micro-batch-size 1 --global-batch-size 4 --train-iters 1 --lr 0
    --lr-decay-style constant --eval-iters 0 --eval-interval 1000 --log-interval 1
    --num-workers 0 --no-one-logger
"""
NO_TEXT = "--tokenizer-type NullTokenizer"
TOKENS = torch.randint(500, (4, LENGTH + 1), generator=torch.Generator().manual_seed(0))


def save_model(folder, kind="llama2", dtype=torch.float32, shard="1GB", **entries):
    model_type, own = KINDS[kind]
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(SIZES | own | entries)))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        # Norm weights of exactly 1 and biases of 0 would hide mistakes.
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return folder


def edit_config(folder, drop=(), **entries):
    path = folder / "config.json"
    kept = {name: x for name, x in json.loads(path.read_text()).items() if name not in drop}
    path.write_text(json.dumps(kept | entries))


def edit_tensors(folder, changes):
    """A value of None removes the tensor."""
    edited = {name: x.clone() for name, x in (tensors(folder) | changes).items() if x is not None}
    save_file(edited, folder / "model.safetensors", {"format": "pt"})


def tensors(folder):
    return {n: x for path in folder.glob("*.safetensors") for n, x in load_file(path).items()}


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(found[name].view(torch.uint8), tensor.view(torch.uint8)), name


def command(*arguments):
    return cli.main(words(*arguments))


def their_losses(folder, tokens=TOKENS, **entries):
    """[samples, S], from transformers. Every tensor of the folder must be used."""
    model, info = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
        **entries,
    )
    assert not info["missing_keys"] and (entries or not info["unexpected_keys"]), info
    with torch.no_grad():
        logits = model(tokens[:, :-1]).logits
    # In float32, torch's softmax over a middle axis loses 1e-4 on a vocabulary of 49,152.
    return F.cross_entropy(logits.double().transpose(1, 2), tokens[:, 1:], reduction="none").float()


def our_losses(world_size, *flags, tokens=TOKENS):
    """[samples, S] of the last step, from Megatron's own loop with no data parallelism."""
    return run_ranks(world_size, train_on, tokens, words(RUN, *flags)).results[-1]


def train_on(tokens, flags):
    from megatron.training.arguments import parse_and_validate_args

    from mindspeed_adapter.training import gpt

    losses, length = [], tokens.shape[1] - 1

    @wrap("mindspeed_adapter.training.gpt:masked_loss", reason="A probe.")
    def record(original, *args):
        losses.append(args[-1].detach().float().clone())
        return original(*args)

    rest = {"position_ids": torch.arange(length), "loss_mask": torch.ones(length)}
    samples = [{"tokens": text[:-1], "labels": text[1:], **rest} for text in tokens] * 50
    sys.argv = ["train", *flags]
    gpt.train(parse_and_validate_args(), lambda sizes, vp_stage=None: (samples, None, None))
    return torch.cat(losses)[-len(tokens) :] if losses else None


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)


def saving(folder, kind="torch_dist"):
    return ["--save", folder, "--save-interval", 100, "--ckpt-format", kind]
