"""Instruction data from Python's own help topics, and the tokens of the prompt types."""

import csv
import json
import re

import pyarrow
import pyarrow.parquet
from megatron.core.datasets.indexed_dataset import IndexedDataset
from transformers import AutoTokenizer

from mindspeed_adapter.data.instructions import prefixes
from tests.hf.models import save_model
from tests.support.tokenizers import sample_text, train_hf_tokenizer

USER, ASSISTANT = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
# As in the published tokenizers, these are tokens without being special.
MARKERS = [USER, ASSISTANT, "<think>", "</think>", "<tool_call>", "</tool_call>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chat_model(folder, **sizes):
    """A Llama with a tokenizer that has every prompt type's tokens, and a ChatML template."""
    train_hf_tokenizer(folder, 500)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.add_tokens(MARKERS)
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(folder)
    return save_model(folder, "llama3", max_position_embeddings=256, **sizes)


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


def write(path, rows, **dialect):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.writer(file, **dialect)
            writer.writerow([name.title() for name in rows[0]] if dialect else rows[0])
            writer.writerows(
                [x if type(x) is str else json.dumps(x) for x in r.values()] for r in rows
            )
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1), "utf-8-sig", newline="\r\n")
    else:
        path.write_text("\n\n".join(map(json.dumps, rows)))
    return path
