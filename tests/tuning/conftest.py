import json

import pytest
from transformers import AutoTokenizer

from tests.hf.models import save_model
from tests.support.tokenizers import train_hf_tokenizer
from tests.tuning.data import CHATML, MARKERS, SPECIAL, alpaca_rows


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A Llama with a tokenizer that has every prompt type's tokens, and a ChatML template."""
    folder = train_hf_tokenizer(tmp_path_factory.mktemp("chat"), 500)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.add_tokens(MARKERS)
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(folder)
    return save_model(folder, "llama3", max_position_embeddings=256)


@pytest.fixture(scope="session")
def alpaca(tmp_path_factory):
    path = tmp_path_factory.mktemp("raw") / "alpaca.json"
    path.write_text(json.dumps(alpaca_rows()[:40]))
    return path
