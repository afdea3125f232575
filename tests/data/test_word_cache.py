import copy

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from longformer_jax.data import word_cache
from longformer_jax.data.sequences import TextEncoder
from tests.encoder.samples import TEXT, small_tokenizer

ODD = [" ", "  ", "\n", "\t", "\0", "\u00a0", "\u0301", "\u200b", "東京", "İ", "ß", "é", "😀", "[SEP]", "'", "x" * 120]
TEXTS = st.lists(st.lists(st.sampled_from([*TEXT.split()[:40], *ODD, *[" "] * 20])).map("".join), max_size=6)
ENCODER = TextEncoder(small_tokenizer("bert"))


@settings(max_examples=200)
@given(TEXTS)
def test_it_gives_the_tokenizers_own_ids_and_offsets(texts):
    np.testing.assert_equal(ENCODER.words.encode(texts), [ENCODER.ids_and_offsets(text) for text in texts])


def test_a_full_cache_starts_again(monkeypatch):
    monkeypatch.setattr(word_cache, "_MOST_WORDS", 10)
    monkeypatch.setattr(word_cache, "_WORDS_IN_A_PART", 7)
    for text in (TEXT[:900], TEXT[500:2000], "a"):
        np.testing.assert_equal(ENCODER.words.encode([text]), [ENCODER.ids_and_offsets(text)])
    assert len(ENCODER.words._numbers) == 1


@pytest.mark.parametrize(("family", "added"), [("roberta", []), ("bert", ["target list"])])
def test_a_tokenizer_whose_tokens_may_span_a_space_has_none(family, added):
    (tokenizer := copy.deepcopy(small_tokenizer(family))).add_tokens(added)
    assert TextEncoder(tokenizer).words is None
