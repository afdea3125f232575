"""Opens and saves a model's tokenizer."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from longformer_jax.errors import UsageError, first_line
from longformer_jax.weights.folder import Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer
else:
    Tokenizer = object  # importing transformers takes seconds

logger = logging.getLogger(__name__)

IGNORE_INDEX = -100  # in labels, a position that is not scored, as in transformers

_SAVE_IT = "Save the model's own tokenizer into its folder."
_SETTINGS_FILES = ("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json")
_PAIR = (
    "Where did Zoë's naïve RÉSUMÉ go in 1999?",
    " It went  to Köln, 東京 and Москва,\nand it didn't come back for 3.5 years (unbelievably).",
)
_NO_LIMIT = int(1e30)  # as transformers writes it


def open_tokenizer(source: Source, cure: str = _SAVE_IT) -> Tokenizer:
    if (base := _base_with_the_tokenizer(source)) is not None:
        return open_tokenizer(base, cure)
    if not source.on_hub and not Path(source.name).is_dir():
        raise UsageError(f"{source.name} is not a folder, so it has no tokenizer. Check the path.")
    from transformers import AutoTokenizer

    library_log = logging.getLogger("transformers.configuration_utils")
    library_log.addFilter(_is_not_about_the_model_type)
    try:
        tokenizer = AutoTokenizer.from_pretrained(source.name, revision=source.revision, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise UsageError(f"The tokenizer of {source.name} does not open ({first_line(error)}). {cure}") from None
    finally:
        library_log.removeFilter(_is_not_about_the_model_type)
    # Given a config and no vocabulary, transformers makes a tokenizer that knows little but the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 4:
        raise UsageError(f"{source.name} has no tokenizer files. {cure}")
    return tokenizer


def _base_with_the_tokenizer(source: Source) -> Source | None:
    """An adapter may bring a tokenizer of its own."""
    return None if any(map(source.own_file, _SETTINGS_FILES)) else source.base


def _is_not_about_the_model_type(record: logging.LogRecord) -> bool:
    """transformers warns of a type that it does not know, although only the tokenizer is asked of it."""
    return "to instantiate a model of type" not in record.getMessage()


def check_tokenizer(
    tokenizer: Tokenizer, vocab_size: int, pad_token_id: int, cure: str = _SAVE_IT, masks: bool = True
) -> None:
    """A model that never `masks` may lack that last token, as bart-large-cnn does."""
    sizes = f"The tokenizer has {len(tokenizer):,} tokens and the model has {vocab_size:,}."
    if len(tokenizer) > vocab_size + (not masks and tokenizer.mask_token_id == vocab_size):
        raise UsageError(f"{sizes} {cure} If you added tokens, call resize_token_embeddings.")
    if tokenizer.pad_token_id != pad_token_id:
        raise UsageError(
            f"The tokenizer pads with id {tokenizer.pad_token_id} and the model with {pad_token_id}. {cure}"
        )
    if len(tokenizer) < 0.9 * vocab_size:
        logger.warning("%s Check that it is the model's own.", sizes)


def save_tokenizer(
    tokenizer: Tokenizer, folder: str | os.PathLike[str], max_length: int | None, prefix_space: bool = False
) -> None:
    """Saved, not copied: beside a Longformer's config, copied files of BERT or XLM-R reopen with wrong ids.

    With `prefix_space`, the saved one puts a space before a text, and so before each of several split words.
    """
    expected = sample_encoding(tokenizer, " " * prefix_space)
    if prefix_space and getattr(tokenizer, "add_prefix_space", None) is False:
        tokenizer.add_prefix_space = tokenizer.init_kwargs["add_prefix_space"] = True
    tokenizer.model_max_length = _NO_LIMIT if max_length is None else max_length
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_truncation()  # some tokenizer.json files carry the old limit
        backend.no_padding()
    for key in ("max_length", "max_len"):
        tokenizer.init_kwargs.pop(key, None)
    tokenizer.save_pretrained(folder)
    if sample_encoding(open_tokenizer(Source(Path(folder))), " " * prefix_space) != expected:
        raise UsageError(
            "Saved and reopened, the model's tokenizer gives other ids. Convert it with another --tokenizer."
        )


def sample_encoding(tokenizer: Tokenizer, start: str = "") -> dict[str, list[int]]:
    return dict(tokenizer(start + _PAIR[0], _PAIR[1], verbose=False))
