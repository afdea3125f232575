"""Tokenises a corpus once, into a file that is mapped and never loaded."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from longformer_jax.data.readers.documents import Blocks, Corpus
from longformer_jax.data.sequences import TextEncoder, cut_between_tokens
from longformer_jax.errors import UsageError, option
from longformer_jax.files import cache_folder, filling_cache, read_json, replacing, write_json
from longformer_jax.weights.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_LAYOUT = 3  # part of the key: raise it when the same corpus would give other tokens
_PIECE_CHARACTERS = 2**13
_BATCH_CHARACTERS = 2**19


class TokenStream(NamedTuple):
    ids: np.ndarray  # every document's tokens, with the separator token between documents
    digest: str


def tokenize(corpus: Corpus, tokenizer: Tokenizer) -> TokenStream:
    path = cache_folder() / "tokens" / f"{_key(corpus, tokenizer)}.bin"
    dtype = np.dtype("<u2" if len(tokenizer) <= 2**16 else "<u4")
    if (digest := _verified_digest(path)) is None:
        with filling_cache(path):
            digest = _verified_digest(path) or _write(path, corpus, tokenizer, dtype)
    return TokenStream(np.memmap(path, dtype, mode="r"), digest)


def _verified_digest(path: Path) -> str | None:
    """None unless the file is the one that its record describes."""
    try:
        recorded = read_json(path.with_suffix(".json")).get("sha256")
        with path.open("rb") as file:
            return recorded if hashlib.file_digest(file, "sha256").hexdigest() == recorded else None
    except (FileNotFoundError, UsageError):
        return None


def _write(path: Path, corpus: Corpus, tokenizer: Tokenizer, dtype: np.dtype) -> str:
    if path.exists():
        logger.warning("The cached tokens in %s are incomplete or damaged, so they are made again.", path)
    digest = hashlib.sha256()
    bar = tqdm(desc=f"Tokenising {corpus.path}", unit=" tokens", unit_scale=True, disable=None, leave=False)
    with replacing(path) as temporary, temporary.open("wb") as file, bar:
        for ids in _encoded(corpus, tokenizer):
            digest.update(block := ids.astype(dtype).tobytes())
            file.write(block)
            bar.update(len(ids))
        if not (size := file.tell()):
            raise UsageError(f"{corpus.path} holds no text. Check the path, and {option('text_column')} for a table.")
    write_json(path.with_suffix(".json"), {"corpus": corpus.path, "sha256": digest.hexdigest()})
    logger.info("Tokenised %s: %s tokens, cached in %s.", corpus.path, f"{size // dtype.itemsize:,}", path)
    return digest.hexdigest()


def _key(corpus: Corpus, tokenizer: Tokenizer) -> str:
    files = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in corpus.files()]
    settings = dataclasses.asdict(corpus) | ({"path": files, "split": None} if files else {})
    del settings["is_verified"]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) if backend else {"vocabulary": tokenizer.get_vocab(), **tokenizer.init_kwargs}
    rules = {name: value for name, value in rules.items() if name not in ("truncation", "padding", "name_or_path")}
    described = json.dumps([_LAYOUT, settings, rules, sorted(tokenizer.all_special_ids)], sort_keys=True, default=str)
    return hashlib.sha256(described.encode()).hexdigest()[:32]


def _encoded(corpus: Corpus, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    first, encoder = True, TextEncoder(tokenizer, bool(corpus.split_special_tokens))
    for batch in _batches(_pieces(corpus.read())):
        rows = encoder.ids([text for text, _ in batch])
        starts = np.cumsum([0, *map(len, rows)])[:-1][[starts_document for _, starts_document in batch]]
        yield np.insert(np.concatenate(rows), starts[first:], tokenizer.sep_token_id)
        first = False


def _pieces(blocks: Blocks) -> Iterator[tuple[str, bool]]:
    """Short texts, each with whether it starts a document. Blank documents are left out."""
    held, starts_document = "", True
    for block in blocks:
        if block is None:
            if held.strip() or not starts_document:
                yield held, starts_document
            held, starts_document = "", True
            continue
        held, start = held + block, 0
        while len(held) - start > _PIECE_CHARACTERS:
            end = cut_between_tokens(held, start, start + _PIECE_CHARACTERS)
            yield held[start:end], starts_document
            start, starts_document = end, False
        held = held[start:]


def _batches(pieces: Iterator[tuple[str, bool]]) -> Iterator[list[tuple[str, bool]]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0]) + 64  # a row has a cost of its own
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
