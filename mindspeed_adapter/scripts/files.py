"""The tiny tokenizers, data and models that stand in for a script's own."""

import base64
import json
import re
from argparse import Namespace
from pathlib import Path
from pydoc_data.topics import topics

import sentencepiece
import tokenizers
import torch
from safetensors.torch import save_file
from transformers import PreTrainedTokenizerFast

from mindspeed_adapter.data.prompts import PROMPT_TYPES
from mindspeed_adapter.data.tokenizer import SENTENCEPIECE
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf.config import read_config, write_config
from mindspeed_adapter.hf.files import write_json
from mindspeed_adapter.hf.source import TABLES
from mindspeed_adapter.models.describe import describe
from mindspeed_adapter.models.family import Family, families
from mindspeed_adapter.scripts.flags import VOCABULARY, Flags

PATH = re.compile(r".*-(dir|path|prefix|file)|save|load|lora-load|ref-model|tokenizer-model")


def write_shared(folder: Path) -> None:
    """Tokenizers of each kind, and data of each kind, from Python's own help topics."""
    texts = [" ".join(topics[name].split())[:600] for name in sorted(topics)]
    asked = [{"instruction": text[:30], "input": ""} for text in texts]
    pairs = [{"chosen": text[30:90], "rejected": text[90:130]} for text in texts]
    for name, rows in {
        "text": [{"text": text} for text in texts],
        "instructions": [x | {"output": y["chosen"]} for x, y in zip(asked, pairs, strict=True)],
        "pairs": [x | y for x, y in zip(asked, pairs, strict=True)],
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(rows))

    markers = set(re.findall(r"<[^<>\s]+>|\[/?[A-Z_g]{4,}\]", "".join(PROMPT_TYPES.values())))
    special = ["<unk>", "<s>", "</s>", "<|endoftext|>", *sorted(markers)]
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, VOCABULARY - 8, show_progress=False, special_tokens=special)
    bpe.save_model(str(folder))
    PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=PROMPT_TYPES["qwen"],
    ).save_pretrained(folder / "tokenizer")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_prefix=folder / "tokenizer",
        vocab_size=VOCABULARY // 2,
        minloglevel=2,
    )
    vocab = [{"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode()} for n in range(256)]
    sizes = {"default_vocab_size": 256 + len(special), "default_num_special_tokens": len(special)}
    tekken = {
        "config": {"pattern": r"\s*\S+|\s+", **sizes},
        "vocab": vocab,
        "special_tokens": [{"rank": n, "token_str": text} for n, text in enumerate(special)],
    }
    (folder / "tekken").mkdir()
    write_json(folder / "tekken" / "tekken.json", tekken)


def with_our_paths(given: Flags, shared: Path) -> Flags:
    """No path of the script's is read or written. The rest lie in the working folder."""
    kind, stage = "".join(given.get("tokenizer-type", ())), given.get("stage")
    model = "tekken/tekken.json" if kind == "MagistralTokenizer" else "tokenizer"
    is_tuning = stage or "is-instruction-dataset" in given
    is_paired = stage == ["dpo"] or "is-pairwise-dataset" in given
    inputs = {
        "tokenizer-name-or-path": "." if kind in SENTENCEPIECE else "tokenizer",
        "tokenizer-model": "tokenizer.model" if kind in SENTENCEPIECE else model,
        "vocab-file": "vocab.json",
        "merge-file": "merges.txt",
    }
    for split in ("", "train-", "valid-", "test-"):
        data = "pairs" if is_paired else "instructions" if is_tuning else "text"
        inputs[f"{split}data-path"] = f"{data}.json"
    paths = {name: name for name in given if PATH.fullmatch(name)} | {
        "ref-model": "load",
        "hf-cfg-dir": "model",
    }
    paths |= {name: str(shared / path) for name, path in inputs.items()}
    return {name: [paths[name]] if name in paths else values for name, values in given.items()}


def write_model(args: Namespace, flags: Flags, folder: Path) -> None:
    """A Hugging Face model with random weights, of the named family or else any that fits."""
    model = describe(vars(args) | {"vocab_size": VOCABULARY})
    model_type, spec = (" ".join(flags.get(name, ())) for name in ("model-type-hf", "spec"))
    named = [x for x in families().values() if model_type in (x.model_type, *x.aliases)]
    if model_type and not named:
        raise AdapterError(f"--model-type-hf {model_type} names no supported family.")
    try:
        family, config = write_config(model, {})
        if named and family not in named:
            config = _nearest(named[0], model)
    except AdapterError:
        if args.lora_target_modules:  # It cannot do without a model.
            named += [x for x in families().values() if any(n in spec for n in x.mindspeed_specs)]
        if not named:
            raise
        config = _nearest(named[0], model)
    family, options = read_config(config)
    torch.manual_seed(0)
    shapes = {n: x for each in family.weights(describe(options)) for n, x in each.stored.items()}
    tensors = {name: _random(name, shape) for name, shape in shapes.items()}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def _nearest(family: Family, model: Namespace) -> dict:
    """Where the flags depart from the family, the launch will judge that."""
    family.before_export(model)
    return {name: x for name, x in family.to_hf(model).items() if x is not None or "rank" in name}


def _random(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    if name.endswith(TABLES):
        return torch.rand(shape).argsort()
    return (0.02 * torch.randn(shape) + name.endswith("norm.weight")).bfloat16()
