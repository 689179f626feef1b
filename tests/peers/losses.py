import json

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def loss_on(model, chats):
    """transformers' mean over the tokens of the replies."""
    tokenizer, losses = AutoTokenizer.from_pretrained(model.name_or_path), []
    for line in chats.read_text().splitlines():
        question, reply = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(
            [question], add_generation_prompt=True, tokenize=False
        )
        parts = (prompt, reply["content"] + "<|im_end|>\n")
        asked, answered = (tokenizer.encode(x, add_special_tokens=False) for x in parts)
        tokens = torch.tensor(asked + answered)
        logits = model(tokens[None]).logits[0, len(asked) - 1 : -1]
        losses.append(F.cross_entropy(logits, tokens[len(asked) :], reduction="none"))
    return torch.cat(losses).mean().item()
