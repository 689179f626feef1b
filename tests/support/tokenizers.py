"""Real text and small real tokenizers for tests, made without a download."""

from pathlib import Path
from pydoc_data.topics import topics


def sample_text() -> list[str]:
    """Python's own help topics, one document each, in a fixed order."""
    return [topics[name] for name in sorted(topics)]


def train_sentencepiece(folder: Path, vocab_size: int = 512) -> Path:
    """Train a model set up like Llama 2's (<unk> 0, <s> 1, </s> 2) and return its file."""
    import sentencepiece

    model = Path(folder) / "tokenizer.model"
    model.parent.mkdir(parents=True, exist_ok=True)
    with model.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(line for text in sample_text() for line in text.splitlines()),
            model_writer=file,
            vocab_size=vocab_size,
            model_type="bpe",
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            num_threads=1,
            minloglevel=2,
        )
    return model


def train_hf_tokenizer(folder: Path, vocab_size: int = 512) -> Path:
    """Train a byte-level BPE that, like Llama 3's, starts each text with BOS. Return its folder.

    <s> is 0 and </s> is 1.
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sample_text(), trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.save_pretrained(folder)
    return Path(folder)
