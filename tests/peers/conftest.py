import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.hf import moe_models
from tests.support.tokenizers import sample_text, train_hf_tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """A tiny Qwen3 in bf16, with its tokenizer."""
    folder = train_hf_tokenizer(tmp_path_factory.mktemp("qwen"), 509)
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=CHATML)
    marks = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "bos_token": "<|im_start|>"}
    tokenizer.add_special_tokens(marks)
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "head_dim": 16}
    config = AutoConfig.for_model("qwen3", **moe_models.SIZES | sizes, initializer_range=0.1)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Four conversations of unequal lengths, as JSON lines."""
    path = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    turns = [(text[:20], text[20 : 50 + 9 * n].strip()) for n, text in enumerate(sample_text()[:4])]
    rows = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in turns]
    path.write_text("\n".join(json.dumps({"messages": row}) for row in rows))
    return path


@pytest.fixture
def offline(tmp_path):
    caches = dict.fromkeys(("HF_HOME", "MODELSCOPE_CACHE"), str(tmp_path / "cache"))
    return caches | {"HF_HUB_OFFLINE": "1", "HYDRA_FULL_ERROR": "1", "MASTER_ADDR": "127.0.0.1"}
