"""Reading raw files, tokenizers and prepared datasets."""
