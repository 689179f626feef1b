"""Instruction data from Python's own help topics, and the tokens of the prompt types."""

import re

from megatron.core.datasets.indexed_dataset import IndexedDataset

from mindspeed_adapter.data.instructions import prefixes
from tests.support.tokenizers import sample_text

USER, ASSISTANT = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
# As in the published tokenizers, these are tokens without being special.
MARKERS = [USER, ASSISTANT, "<think>", "</think>", "<tool_call>", "</tool_call>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def alpaca_rows():
    """Each asks for the rest of a sentence."""
    sentences = re.findall(r"[A-Z][a-z ,]{30,90}\.", " ".join(" ".join(sample_text()).split()))
    return [
        {"instruction": "Go on.", "input": " ".join(text.split()[:2]), "output": text}
        for text in dict.fromkeys(sentences)
    ]


def prepared(prefix):
    """Each sample's ids and labels, read by Megatron's own reader."""
    ids, labels, _ = map(IndexedDataset, prefixes(prefix))
    return [(ids[index].tolist(), labels[index].tolist()) for index in range(len(ids))]
