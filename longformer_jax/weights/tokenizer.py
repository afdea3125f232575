"""Opens and saves a model's tokenizer."""

import os
from pathlib import Path
from typing import Any

from longformer_jax.errors import UsageError, first_line
from longformer_jax.weights.source import Source

_NO_LIMIT = int(1e30)  # as transformers writes it


def open_tokenizer(source: Source, cure: str = "Save the model's tokenizer into that folder.") -> Any:
    if not source.on_hub and not Path(source.name).is_dir():
        raise UsageError(f"{source.name} is not a folder, so it has no tokenizer. Check the path.")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(source.name, revision=source.revision, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise UsageError(f"The tokenizer of {source.name} does not open ({first_line(error)}). {cure}") from None
    # Given a config and no vocabulary, transformers makes a tokenizer that knows little but the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 4:
        raise UsageError(f"{source.name} has no tokenizer files. {cure}")
    return tokenizer


def save_tokenizer(tokenizer: Any, folder: str | os.PathLike[str], max_length: int | None) -> None:
    """Saved, not copied: beside a Longformer's config, copied files of BERT or XLM-R reopen with wrong ids."""
    tokenizer.model_max_length = _NO_LIMIT if max_length is None else max_length
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_truncation()  # some tokenizer.json files carry the old limit
        backend.no_padding()
    for key in ("max_length", "max_len"):
        tokenizer.init_kwargs.pop(key, None)
    tokenizer.save_pretrained(folder)
