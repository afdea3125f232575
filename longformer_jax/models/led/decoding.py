"""Greedy, sampled and beam decoding, each in one loop. The rules are those of transformers' `generate`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from longformer_jax.weights.generation import GenerationSettings

# (cache, each row's last token, its position) -> (the next logits, cache). A cache's arrays start with rows.
Step = Callable[[PyTree, Array, Array], tuple[Array, PyTree]]


class SpecialTokens(NamedTuple):
    end: int
    padding: int


class _Beams(NamedTuple):
    tokens: Int[Array, "batch beams length"]
    scores: Float[Array, "batch beams"]  # falling, and -inf for an empty place

    def best(self, count: int) -> tuple["_Beams", Array]:
        scores, places = lax.top_k(self.scores, count)
        return _Beams(jnp.take_along_axis(self.tokens, places[..., None], axis=1), scores), places

    def only(self, kept: Array) -> "_Beams":
        return self._replace(scores=jnp.where(kept, self.scores, -jnp.inf))


def decode(
    step: Step,
    cache: PyTree,
    prefix: Int[Array, "batch given"],
    special: SpecialTokens,
    settings: GenerationSettings,
    keys: Array | None,
    count: int = 1,
) -> Int[Array, "rows length"]:
    """`count` sequences for each prefix. The cache has a row for each beam or sample. A row that met NaN is all -1."""
    given, width = prefix.shape[1], max(count, settings.num_beams)
    tokens = jnp.pad(prefix, ((0, 0), (0, settings.length - given)), constant_values=special.padding)
    rows = tokens.repeat(width, axis=0)
    if given > 1:
        cache = lax.fori_loop(0, given - 1, lambda at, cache: step(cache, rows[:, at], at)[1], cache)
    if settings.num_beams > 1:
        beams, sound = _beam_search(step, cache, tokens, given, special, settings)
        return jnp.where(sound[:, None, None], beams[:, :count], -1).reshape(-1, settings.length)
    if keys is not None and count > 1:
        keys = jax.vmap(lambda key: jax.random.split(key, count))(keys).reshape(-1)
    rows, sound = _one_at_a_time(step, cache, rows, given, special, settings, keys)
    return jnp.where(sound[:, None], rows, -1)


def _one_at_a_time(
    step: Step,
    cache: PyTree,
    tokens: Array,
    given: int,
    special: SpecialTokens,
    settings: GenerationSettings,
    keys: Array | None,
) -> tuple[Array, Array]:
    def advance(state: PyTree) -> PyTree:
        size, ended, sound, tokens, cache = state
        logits, cache = step(cache, tokens[:, size - 1], size - 1)
        scores = _constrained(logits, tokens, size, given, special, settings)
        if keys is not None and settings.do_sample:
            now = jax.vmap(jax.random.fold_in, (0, None))(keys, size)
            chosen = jax.vmap(jax.random.categorical)(now, _likeliest(scores / settings.temperature, settings))
        else:
            chosen = scores.argmax(axis=1)
        tokens = tokens.at[:, size].set(jnp.where(ended, special.padding, chosen))
        return size + 1, ended | (chosen == special.end), sound & ~jnp.isnan(logits).any(axis=1), tokens, cache

    none = jnp.zeros(len(tokens), bool)
    state = lax.while_loop(_is_open(settings), advance, (jnp.int32(given), none, ~none, tokens, cache))
    return state[3], state[2]


def _beam_search(
    step: Step, cache: PyTree, tokens: Array, given: int, special: SpecialTokens, settings: GenerationSettings
) -> tuple[Array, Array]:
    (batch, length), width, penalty = tokens.shape, settings.num_beams, settings.length_penalty

    def advance(state: PyTree) -> PyTree:
        size, closed, sound, live, done, cache = state
        rows = live.tokens.reshape(batch * width, length)
        logits, cache = step(cache, rows[:, size - 1], size - 1)
        scores = _constrained(jax.nn.log_softmax(logits), rows, size, given, special, settings) + live.scores.reshape(
            -1, 1
        )

        # Each beam has one way to end, so twice the width always leaves enough that go on.
        scores, places = lax.top_k(scores.reshape(batch, -1), 2 * width)
        parents, chosen = jnp.divmod(places, logits.shape[1])
        grown = _Beams(jnp.take_along_axis(live.tokens, parents[..., None], axis=1).at[..., size].set(chosen), scores)
        ends = (chosen == special.end) | (size + 1 == length)
        live, places = grown.only(~ends).best(width)
        sources = (jnp.take_along_axis(parents, places, axis=1) + width * jnp.arange(batch)[:, None]).reshape(-1)

        ended = grown.only(ends & (jnp.arange(2 * width) < width) & ~closed[:, None])
        ended = ended._replace(scores=ended.scores / (size + 1 - given).astype(jnp.float32) ** penalty)
        done, _ = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), done, ended).best(width)
        hoped_size = length - given if settings.early_stopping == "never" and penalty > 0 else size + 1 - given
        closed |= live.scores[:, 0] / jnp.float32(hoped_size) ** penalty <= done.scores[:, -1]
        closed |= (settings.early_stopping is True) & (done.scores[:, -1] > -jnp.inf)
        sound &= ~jnp.isnan(logits).reshape(batch, -1).any(axis=1)
        return size + 1, closed, sound, live, done, jax.tree.map(lambda x: x[sources], cache)

    empty = _Beams(jnp.repeat(tokens[:, None], width, axis=1), jnp.full((batch, width), -jnp.inf, jnp.float32))
    first, none = empty._replace(scores=empty.scores.at[:, 0].set(0)), jnp.zeros(batch, bool)
    state = lax.while_loop(_is_open(settings), advance, (jnp.int32(given), none, ~none, first, empty, cache))
    return state[4].tokens, state[2]


def _is_open(settings: GenerationSettings) -> Callable[[PyTree], Array]:
    return lambda state: (state[0] < settings.length) & ~state[1].all()


def _constrained(
    scores: Array, tokens: Array, size: Array, given: int, special: SpecialTokens, settings: GenerationSettings
) -> Array:
    """The scores of the token that follows each row's first `size`."""
    (rows, length), vocabulary = tokens.shape, jnp.arange(scores.shape[1])

    def among(candidates: Array, counted: Array) -> Array:
        marked = jnp.where(counted, candidates, len(vocabulary))
        return jnp.zeros(scores.shape, bool).at[jnp.arange(rows)[:, None], marked].set(True, mode="drop")

    if (penalty := settings.repetition_penalty) != 1:
        lowered = jnp.where(scores < 0, scores * penalty, scores / penalty)
        scores = jnp.where(among(tokens, jnp.arange(length) < size), lowered, scores)
    if 0 < (span := settings.no_repeat_ngram_size) <= length:
        grams = tokens[:, jnp.arange(length - span + 1)[:, None] + jnp.arange(span)]
        recent = tokens[:, size - span + 1 + jnp.arange(span - 1)]
        would_repeat = (grams[..., :-1] == recent[:, None]).all(axis=2) & (jnp.arange(grams.shape[1]) + span <= size)
        scores = jnp.where(among(grams[..., -1], would_repeat), -jnp.inf, scores)
    # transformers lets the end token pass.
    for *start, last in (word for word in settings.bad_words_ids if word != (special.end,)):
        follows = (tokens[:, size - len(start) + jnp.arange(len(start))] == jnp.array(start, int)).all(axis=1)
        scores = jnp.where((follows & (size > len(start)))[:, None] & (vocabulary == last), -jnp.inf, scores)
    scores = jnp.where((size < settings.min_length) & (vocabulary == special.end), -jnp.inf, scores)
    for token, place in ((settings.forced_bos_token_id, 1), (settings.forced_eos_token_id, length - 1)):
        if token is not None:
            scores = jnp.where(size == place, jnp.where(vocabulary == token, 0.0, -jnp.inf), scores)
    begins = size == given + (given == 1 and settings.forced_bos_token_id is not None)
    for ids, applies in ((settings.suppress_tokens, True), (settings.begin_suppress_tokens, begins)):
        if ids:
            scores = jnp.where(applies & jnp.isin(vocabulary, jnp.array(ids)), -jnp.inf, scores)
    return scores


def _likeliest(scores: Array, settings: GenerationSettings) -> Array:
    """Keeps the `top_k` best, and of those the fewest whose probabilities add up to `top_p`."""
    count = min(settings.top_k or scores.shape[1], scores.shape[1])
    if count == scores.shape[1] and settings.top_p >= 1:
        return scores
    best = lax.top_k(scores, count)[0]
    if settings.top_p < 1:
        chances = jax.nn.softmax(best)
        best = jnp.where(chances.cumsum(axis=1) - chances < settings.top_p, best, best[:, :1])
    return jnp.where(scores >= best.min(axis=1, keepdims=True), scores, -jnp.inf)
