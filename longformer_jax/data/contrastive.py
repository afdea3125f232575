"""The batches that train an embedder: documents, their queries, and which documents may be a query's negatives."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from longformer_jax.data.batching import Epochs, choose_buckets, padded_length
from longformer_jax.data.examples import Example
from longformer_jax.data.sequences import Piece

_SPAN_TOKENS = (4, 16)  # about a question's


class Row(NamedTuple):
    document: int
    queries: list[int]
    negatives: list[int]  # the hard ones of all those


class Drawn(NamedTuple):
    documents: list[Piece]  # for each row, its own and then its negatives
    queries: list[Piece]  # likewise by row
    length: int  # that the documents are padded to
    is_query: np.ndarray  # [rows, queries]: False for one that only fills a shape
    is_candidate: np.ndarray  # [rows, queries, documents]: the query's own document, and its negatives


class TrainingPairs:
    """A text's number is that of its first copy, so that a relevant document is known under any id.

    Args:
        queries: With their grades as their answers.
        query_pieces: Their tokens, which start with those of their side's entry in `prompts`.
        room: For a document's tokens in a sequence of `length`.
        settings: The config's `data`.
    """

    def __init__(
        self,
        queries: Sequence[Example],
        documents: Sequence[Example],
        query_pieces: Sequence[Piece],
        document_pieces: Sequence[Piece],
        prompts: Mapping[str, Piece],
        room: int,
        length: int,
        settings: ConfigDict,
        seed: int,
    ) -> None:
        self.queries, self.documents, self.prompts = query_pieces, document_pieces, prompts
        self.settings, self._specials = settings, length - room
        first_copies: dict[tuple[str, str], int] = {}
        numbers = {x.id: first_copies.setdefault((x.title, x.document), n) for n, x in enumerate(documents)}
        self._distinct = list(first_copies.values())
        relevant: dict[str, set[int]] = {}
        asked: dict[int, list[int]] = {}
        for number, query in enumerate(queries):
            own = {numbers[id] for id, grade in query.answer.items() if grade > 0 and id in numbers}
            relevant.setdefault(query.document, set()).update(own)
            for document in sorted(own):
                asked.setdefault(document, []).append(number)
        self._relevant = [relevant[query.document] for query in queries]

        @functools.cache  # a query may have thousands of rows, and as many negatives
        def hard_negatives(*group: int) -> list[int]:
            judged = ((n, numbers[id]) for n in group for id in queries[n].answer if id in numbers)
            return sorted({own for n, own in judged if own not in self._relevant[n]}) if settings.negatives else []

        @functools.cache
        def longest_negative(*group: int) -> int:
            return int(sizes[hard_negatives(*group)].max(initial=0))

        sizes = np.array([min(room, len(piece.first)) for piece in document_pieces]) + self._specials
        self.rows, random, share = [], np.random.default_rng([seed, 0, 0, 2]), settings.queries_per_document
        for document, own_queries in asked.items():
            for group in np.array_split(random.permutation(own_queries), -(-len(own_queries) // share)):
                self.rows.append(Row(document, group.tolist(), hard_negatives(*sorted(group.tolist()))))
        self.negative_count = min(settings.negatives, max((len(row.negatives) for row in self.rows), default=0))
        self._query_count = max((len(row.queries) for row in self.rows), default=0)

        longest = np.array([max(sizes[x.document], longest_negative(*sorted(x.queries))) for x in self.rows], int)
        self.epochs = Epochs(choose_buckets(longest, length, settings.buckets), seed)
        span = (len(prompts["query"].first) + _SPAN_TOKENS[1]) * bool(settings.spans)
        most = max([span, *(len(piece.first) for piece in query_pieces)]) + self._specials
        self.query_length = padded_length(most, min(length, settings.max_query_tokens))

    def draw(self, members: np.ndarray, batch_size: int, random: np.random.Generator) -> Drawn:
        """Rows repeat to fill an epoch's last batch, and then count neither as queries nor as negatives."""
        rows = [self.rows[member] for member in np.resize(members, min(batch_size, len(self.rows)))]
        length, width = self.epochs.length(members), 1 + self.negative_count
        numbers = np.array([[row.document, *self._negatives(row, random)] for row in rows]).ravel()
        documents = [self._part(number, length - self._specials, random) for number in numbers]
        is_query = np.ones((len(rows), self._query_count + self.settings.spans), bool)
        is_candidate = np.ones((*is_query.shape, len(numbers)), bool)
        queries: list[Piece] = []
        for at, row in enumerate(rows):
            own = np.resize(row.queries, self._query_count)
            queries += [self.queries[number] for number in own]
            queries += [self._span(documents[at * width], random) for _ in range(self.settings.spans)]
            is_query[at, len(row.queries) : self._query_count] = False
            is_candidate[at] = numbers != row.document
            is_candidate[at, : len(own)] = [[x not in self._relevant[n] for x in numbers.tolist()] for n in own]
        is_query[len(members) :], is_candidate[..., len(members) * width :] = False, False
        is_candidate[np.arange(len(rows)), :, np.arange(len(rows)) * width] = True
        return Drawn(documents, queries, length, is_query, is_candidate)

    def _negatives(self, row: Row, random: np.random.Generator) -> list[int]:
        """Where it has too few hard ones, any documents take their place."""
        hard = random.permutation(row.negatives)[: self.negative_count].astype(int).tolist()
        others = random.integers(len(self._distinct), size=self.negative_count - len(hard))
        return hard + [self._distinct[number] for number in others]

    def _part(self, document: int, room: int, random: np.random.Generator) -> Piece:
        piece, prompt = self.documents[document], len(self.prompts["document"].first)
        spare = len(piece.first) - room
        skipped = random.integers(spare + 1) if self.settings.random_start and spare > 0 else 0
        return piece._replace(first=np.concatenate([piece.first[:prompt], piece.first[prompt + skipped :]])[:room])

    def _span(self, document: Piece, random: np.random.Generator) -> Piece:
        prompt, text = self.prompts["query"], document.first[len(self.prompts["document"].first) :]
        size = random.integers(*_SPAN_TOKENS, endpoint=True)
        start = random.integers(max(0, len(text) - int(size)) + 1)
        ids = np.concatenate([prompt.first, text[start : start + size]])
        return prompt._replace(first=ids[: self.query_length - self._specials])
