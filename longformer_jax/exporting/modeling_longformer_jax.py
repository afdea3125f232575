"""The long encoders of longformer-jax in PyTorch, for `trust_remote_code=True`. It needs only torch and transformers.

The config says which tokens are global, where positions start again and which texts get full attention. All of that
follows from the tokenizer's output. Time and memory are linear in the length, and no branch depends on the data, so it
also exports to ONNX with a free length.
"""

import bisect
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel, modeling_outputs as outputs
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import can_return_tuple

Heads = slice | list[int]
Inputs = tuple[Tensor | None, ...]  # the first six of `forward`
States = tuple[Tensor, ...] | None
WithLogits = (  # sentence-transformers reads these classes' fields
    outputs.SequenceClassifierOutput
    | outputs.TokenClassifierOutput
    | outputs.MultipleChoiceModelOutput
    | outputs.MaskedLMOutput
)

_ALL = slice(None)
_BLOCK = 64  # queries that share one gathered stretch of keys
_MOST_OF_SHORTER_TEXT = 60
_MOST_OF_NAMED_TEXT = {"first text": 60, "second text": 256}
_STRETCHES_IN_A_RUN = 6
_FURTHEST = 128  # MPNet's last bucket holds every distance from here on
_BUCKETS = [
    16 * (ahead > 0) + bisect.bisect([*range(1, 9), 12, 16, 23, 32, 46, 64, 91], abs(ahead))
    for ahead in range(-_FURTHEST, _FURTHEST + 1)
]


class LongformerJaxConfig(PreTrainedConfig):
    """These are the fields that config.json leaves out unless they are used."""

    model_type = "longformer_jax"
    layer_windows = dense_length = restarts = attn_logit_softcapping = None
    embedding_size = relative_attention_num_buckets = None
    position_embedding_type, global_tokens, classifier_activation = "absolute", "none", "tanh"
    attention_dilation, moved_positions, attention_sinks, pooling_layers = 1, 0, False, ()


class ModernBertJaxConfig(PreTrainedConfig):
    model_type = "longformer_jax_modernbert"
    layer_windows = local_window = dense_length = attn_logit_softcapping = None


# Which tokens are global, and what their positions are.


def _global_tokens(config: PreTrainedConfig, ids: Tensor, real: Tensor, named: str) -> Tensor | None:
    """`named` are a head's own: "none", "first token", "first text" or "second text"."""
    special = config.global_tokens == "special"
    named = "first token" if named == "none" and config.global_tokens == "first" else named
    if named == "none" and not special:
        return None
    places = torch.arange(ids.shape[1], device=ids.device)
    start, last = _ends(real)
    separates = real & (ids == (-2 if config.sep_token_id is None else config.sep_token_id))
    first_end = torch.where(separates, places, last).amin(1, keepdim=True)
    is_doubled = (separates & (places == first_end + 1)).any(1, keepdim=True)  # as in RoBERTa
    second = torch.minimum(first_end + 1 + is_doubled.long(), last)
    texts = {"first text": (start + 1, first_end), "second text": (second, last)}

    runs = [(start, start + 1)] if special or named != "second text" else []
    runs += [(first_end, second)] if special else []
    runs += [(last, last + 1)] if special or named == "second text" else []
    if named in texts:
        begin, stop = texts[named]
        runs.append((begin, torch.minimum(stop, begin + _MOST_OF_NAMED_TEXT[named]) if special else stop))
    elif special and named != "none":
        is_second = last - second < first_end - start - 1
        begin, stop = (torch.where(is_second, y, x) for x, y in zip(*texts.values(), strict=True))
        runs.append((begin, torch.minimum(stop, begin + _MOST_OF_SHORTER_TEXT)))
    return functools.reduce(torch.logical_or, ((places >= begin) & (places < stop) for begin, stop in runs))


def _ends(real: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's first and last real token."""
    places = torch.arange(real.shape[1], device=real.device)
    last = torch.where(real, places, 0).amax(1, keepdim=True)
    return torch.where(real, places, last).amin(1, keepdim=True), last


def _position_ids(config: PreTrainedConfig, ids: Tensor, tokens: "Tokens") -> Tensor:
    first, is_word = config.pad_token_id + 1, ids != config.pad_token_id
    offsets = ((is_word & (tokens.real.long().cumsum(1) > 0)).long().cumsum(1) - 1).clamp(min=0)
    positions = offsets if not config.restarts else _restarted(config.restarts, ids, offsets, is_word & tokens.real)
    if tokens.dense_sizes is not None:  # those texts get the source model's own rows, the last of which were moved
        kept, moved = config.source_max_length or 0, config.moved_positions
        is_moved = (offsets >= kept) & (offsets < kept + moved)
        own = torch.where(is_moved, offsets + (config.max_position_embeddings - first - moved - kept), offsets)
        positions = torch.where(tokens.dense_sizes > 0, own, positions)
    return torch.where(is_word, first + positions, config.pad_token_id)


def _restarted(restarts: dict[str, Any], ids: Tensor, offsets: Tensor, real: Tensor) -> Tensor:
    """Fixed stretches of the text each hold one restart, after the last token there of the best kind that occurs."""
    first, end = restarts["first"], restarts["end"]
    stretch = (end - first) // _STRETCHES_IN_A_RUN
    past = offsets - (end - stretch + 1)
    within = past.clamp(min=0) % (end - first - stretch + 1)
    may_start = real & (past >= 0) & (within < stretch)

    def follows(kind: list[int], by: int) -> Tensor:
        earlier = ids[:, (torch.arange(ids.shape[1], device=ids.device) - by).clamp(min=0)]
        return (earlier[..., None] == ids.new_tensor([-2, *kind])).any(2)

    merit = torch.zeros_like(offsets)
    for rank, kind in enumerate(reversed(restarts["after"]), 1):
        abbreviations = restarts["abbreviations"] if rank == len(restarts["after"]) else []
        merit = torch.where(follows(kind, 1) & ~follows(abbreviations, 2), rank, merit)
    score = torch.where(may_start, merit * stretch + within, -1).float()
    best = functional.max_pool2d(score[:, None, None], (1, 2 * stretch - 1), 1, (0, stretch - 1))  # 1d fixes the length
    starts = (may_start & (score == best[:, 0, 0])).long()
    run = starts.cumsum(1)
    start = torch.zeros_like(offsets).scatter_add(1, run, offsets * starts).gather(1, run)
    return torch.where(real, offsets - start + first * (run > 0).long(), 0)


def _rotated(x: Tensor, positions: Tensor, base: float) -> Tensor:
    """`x` is [batch, tokens, heads, head_dim]. Counted in 2**-32 turns, an angle is exact at any position."""
    size, unit = x.shape[3], 2 * math.pi / 2**32
    phases = positions[..., None, None] * positions.new_tensor(
        [round(base ** (-n / size) / unit) for n in range(0, size, 2)]
    )
    angles = ((phases + 2**31) % 2**32 - 2**31).float() * unit
    (first, second), sine, cosine = x.float().chunk(2, dim=3), angles.sin(), angles.cos()
    return torch.cat([first * cosine - second * sine, second * cosine + first * sine], dim=3).to(x.dtype)


# Attention.


class Band(NamedTuple):
    left: int
    right: int
    strides: tuple[int, ...]  # for each head
    is_first_level: bool = True  # which has the global tokens, and full attention on a short text


class Blocks(NamedTuple):
    """A band as blocks of queries, each with its keys. The global keys come last."""

    queries: Tensor  # [blocks, queries], their places among the whole batch's tokens
    keys: Tensor  # [blocks, keys]
    mask: Tensor  # [1, blocks, queries, keys], to add
    order: Tensor  # each token's place among the blocks' queries


class Tokens:
    """What every layer is told about the input."""

    def __init__(
        self, config: PreTrainedConfig, real: Tensor, is_global: Tensor | None, positions: Tensor | None
    ) -> None:
        self.real, self.places = real, torch.arange(real.shape[1], device=real.device)
        self.positions = self.places[None] if positions is None else positions  # for rotary ones
        self.is_global = self.dense_sizes = None
        if is_global is not None:
            self.is_global = is_global & real
            self.counts = self.is_global.long().cumsum(1)
            slots = torch.arange(_as_size(self.counts.max().clamp(min=1)), device=real.device)
            self.global_places = (self.counts[:, None] <= slots[:, None]).sum(2)  # the length, for an unused slot
        if config.dense_length:
            start, last = _ends(real)
            self.dense_sizes = torch.where(last - start < config.dense_length, last - start + 1, 0)
        self._blocks: dict[tuple[Band, int, torch.dtype], Blocks] = {}

    def in_batch(self, places: Tensor) -> Tensor:
        """From each row's own places. One past the end becomes the last."""
        rows = torch.arange(self.real.shape[0], device=places.device).view(-1, *[1] * (places.ndim - 1))
        return rows * self.real.shape[1] + torch.minimum(places, self.places.max())

    def read(self, x: Tensor, places: Tensor) -> Tensor:
        at = self.in_batch(places)
        return x.flatten(0, 1).index_select(0, at.flatten()).view(*at.shape, *x.shape[2:])

    def blocks(self, band: Band, stride: int, dtype: torch.dtype) -> Blocks:
        if (key := (band, stride, dtype)) not in self._blocks:
            self._blocks[key] = self._new_blocks(band, stride, dtype)
        return self._blocks[key]

    def _new_blocks(self, band: Band, stride: int, dtype: torch.dtype) -> Blocks:
        """A block's tokens are from one of a dilated head's interleaved subsequences."""
        (batch, length), count = self.real.shape, functools.partial(torch.arange, device=self.real.device)
        reach = (
            self.dense_sizes if self.dense_sizes is not None and band.is_first_level else self.places.new_zeros(1, 1)
        )
        left, right, steps = reach.clamp(min=band.left), reach.clamp(min=band.right), self.places.max() // stride + 1
        width = torch.minimum(left.max() + right.max() + _BLOCK, steps)
        firsts = count((length + stride * _BLOCK - 1) // (stride * _BLOCK)) * _BLOCK
        starts = torch.minimum((firsts - left.max()).clamp(min=0), steps - width)
        queries, keys = (
            ((own[:, None, None] + count(size)) * stride + count(stride)[:, None]).flatten(0, 1)
            for own, size in ((firsts, _BLOCK), (starts, _as_size(width)))
        )
        ahead, keys = keys[:, None] - queries[..., None], keys.expand(batch, -1, -1)
        allowed = (ahead >= -stride * left[..., None, None]) & (ahead <= stride * right[..., None, None])
        is_global = self.is_global if band.is_first_level else None
        is_usable = self.read(self.real if is_global is None else self.real & ~is_global, keys) & (keys < length)
        allowed = allowed & is_usable[:, :, None]
        if is_global is not None:
            others = self.global_places[:, None].expand(-1, keys.shape[1], -1)
            keys = torch.cat([keys, others], dim=2)
            allowed = torch.cat([allowed, (others < length)[:, :, None].expand(-1, -1, _BLOCK, -1)], dim=3)
        step = self.places // stride
        order = (step // _BLOCK * stride + self.places % stride) * _BLOCK + step % _BLOCK
        order = (count(batch)[:, None] * (queries.shape[0] * _BLOCK) + order).flatten()
        queries, keys = (self.in_batch(places).flatten(0, 1) for places in (queries[None], keys))
        return Blocks(queries, keys, _to_add(allowed, dtype).flatten(0, 1)[None], order)


def _as_size(number: Tensor) -> int:
    size = number.item()
    torch._check(size >= 1)
    return size


def _heads_first(x: Tensor) -> Tensor:
    return x.permute(2, 0, 1, 3)


def _to_add(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return (~allowed).to(dtype) * (torch.finfo(dtype).min / 2)


class Attention(nn.Module):
    """Projections are [batch, length, heads, head_dim], and scores [heads, rows or blocks, queries, keys]."""

    def __init__(self, config: PreTrainedConfig, dropout: float) -> None:
        super().__init__()
        self.heads, self.cap, self.dropout_rate = config.num_attention_heads, config.attn_logit_softcapping, dropout
        self.scale = (config.hidden_size // self.heads) ** -0.5
        self.register_parameter("sinks", None)
        self.register_parameter("distance_bias", None)

    def by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1))

    def along_band(self, band: Band, tokens: Tokens, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        groups = [[head for head, x in enumerate(band.strides) if x == stride] for stride in sorted({*band.strides})]
        if query.is_cpu and not torch.compiler.is_exporting():  # one head's gathered keys stay in the cache
            groups = [[head] for head in range(self.heads)]
        parts = []
        for own in groups:
            heads = slice(own[0], own[-1] + 1) if own[-1] - own[0] < len(own) else own
            blocks = tokens.blocks(band, band.strides[own[0]], query.dtype)
            queries, keys, values = (
                _heads_first(x[:, :, heads])
                .flatten(1, 2)
                .contiguous()
                .index_select(1, at.flatten())
                .unflatten(1, at.shape)
                for x, at in ((query, blocks.queries), (key, blocks.keys), (value, blocks.keys))
            )
            out = self.mixed(queries, keys, values, blocks.mask, self.bias(blocks.queries, blocks.keys, heads), heads)
            parts.append(out.flatten(1, 2).index_select(1, blocks.order).transpose(0, 1))
        out, order = torch.cat(parts, dim=1), [head for own in groups for head in own]
        out = out if order == sorted(order) else out[:, [*map(order.index, range(self.heads))]]
        return out.reshape(*query.shape[:2], self.heads * query.shape[3])

    def mixed(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, bias: Tensor | None = None, heads: Heads = _ALL
    ) -> Tensor:
        if self.cap or self.sinks is not None or torch.compiler.is_exporting():
            return self.weights(query * self.scale @ key.transpose(2, 3), mask, bias, heads) @ value
        added = mask if bias is None else mask + bias
        return functional.scaled_dot_product_attention(query, key, value, added, self.dropout_rate * self.training)

    def weights(self, scores: Tensor, mask: Tensor, bias: Tensor | None, heads: Heads = _ALL) -> Tensor:
        scores = scores if bias is None else scores + bias
        scores = (self.cap * torch.tanh(scores / self.cap) if self.cap else scores) + mask
        if self.sinks is None:
            weights = scores.softmax(3)
        else:
            sinks = self.sinks[heads][:, None, None, None].expand(*scores.shape[:3], 1)
            weights = torch.cat([sinks, scores], dim=3).softmax(3)[..., 1:]
        return functional.dropout(weights.to(mask.dtype), self.dropout_rate, self.training)

    def bias(self, queries: Tensor, keys: Tensor, heads: Heads = _ALL) -> Tensor | None:
        """MPNet's, for the distances between these places."""
        if self.distance_bias is None:
            return None
        ahead = (keys[:, None] - queries[..., None]).clamp(-_FURTHEST, _FURTHEST) + _FURTHEST
        return self.distance_bias[keys.new_tensor(_BUCKETS)].T[heads][:, ahead]

    def global_weights(self, tokens: Tokens, products: Tensor) -> Tensor:
        mask = _to_add(tokens.real, products.dtype)[None, :, None]
        return self.weights(products * self.scale, mask, self.bias(tokens.global_places, tokens.places[None]))

    def global_rows(self, tokens: Tokens, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        weights = self.global_weights(tokens, _heads_first(query) @ _heads_first(key).transpose(2, 3))
        return (weights @ _heads_first(value)).permute(1, 2, 0, 3)

    def with_rows(self, tokens: Tokens, out: Tensor, rows: Tensor) -> Tensor:
        """The global tokens' rows take their places."""
        assert tokens.is_global is not None
        places = torch.where(tokens.is_global, out.shape[1] + tokens.counts - 1, tokens.places)
        joined = torch.cat([out, rows.flatten(2)], dim=1)
        starts = torch.arange(out.shape[0], device=out.device)[:, None] * joined.shape[1]
        return joined.flatten(0, 1).index_select(0, (starts + places).flatten()).view_as(out)


class LongformerSelfAttention(Attention):
    def __init__(self, config: LongformerJaxConfig, number: int) -> None:
        super().__init__(config, config.attention_probs_dropout_prob)
        windows = config.layer_windows or config.attention_window
        window, strides = (x if isinstance(x, int) else x[number] for x in (windows, config.attention_dilation))
        self.band = Band(window // 2, window // 2, (strides,) * self.heads if isinstance(strides, int) else (*strides,))
        self.rope_theta = config.rope_theta if config.position_embedding_type == "rotary" else None
        self.query, self.key, self.value, self.query_global, self.key_global, self.value_global = (
            nn.Linear(config.hidden_size, config.hidden_size) for _ in range(6)
        )
        if config.attention_sinks:
            self.sinks = nn.Parameter(torch.zeros(self.heads))
        if config.relative_attention_num_buckets:
            self.distance_bias = nn.Parameter(torch.zeros(config.relative_attention_num_buckets, self.heads))
        self.pooled = PooledAttention(config) if number in config.pooling_layers else None

    def forward(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        query, key = (self.turned(self.by_head(x(hidden)), tokens.positions) for x in (self.query, self.key))
        out = self.along_band(self.band, tokens, query, key, self.by_head(self.value(hidden)))
        if tokens.is_global is not None:
            out = self.with_rows(tokens, out, self._projected_rows(hidden, tokens))
        if self.pooled is not None:
            out = out + self.pooled(hidden if self.pooled.mixes else out, self, tokens)
        return out * tokens.real[..., None].to(out.dtype)

    def turned(self, x: Tensor, positions: Tensor) -> Tensor:
        return x if self.rope_theta is None else _rotated(x, positions, self.rope_theta)

    def _projected_rows(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        places, to_key, to_value = tokens.global_places, self.key_global, self.value_global
        query = self.by_head(self.query_global(tokens.read(hidden, places)))
        are_few = torch.compiler.is_exporting() or places.shape[1] * self.heads < hidden.shape[2]
        if self.rope_theta or not (are_few and type(to_key) is type(to_value) is nn.Linear):  # an adapter must run
            query = self.turned(query, tokens.read(tokens.positions.expand(hidden.shape[:2]), places))
            key = self.turned(self.by_head(to_key(hidden)), tokens.positions)
            return self.global_rows(tokens, query, key, self.by_head(to_value(hidden)))
        # It is cheaper to move the two matrices to the queries' side than to project every token.
        query = query.transpose(1, 2)
        keys, values = (x.weight.unflatten(0, (self.heads, -1)) for x in (to_key, to_value))
        products = ((query @ keys).flatten(1, 2) @ hidden.transpose(1, 2)).view(*query.shape[:3], hidden.shape[1])
        products = products + query @ self.by_head(to_key.bias)[..., None]
        weights = self.global_weights(tokens, products.transpose(0, 1)).transpose(0, 1)
        mixed = (weights.flatten(1, 2) @ hidden).view(*query.shape[:3], hidden.shape[2])
        out = mixed @ values.transpose(1, 2) + weights.sum(3, keepdim=True) * self.by_head(to_value.bias)[:, None]
        return out.transpose(1, 2)


class PooledAttention(Attention):
    """Poolingformer's second level: a band over pools of keys and values, dilated by their stride."""

    def __init__(self, config: LongformerJaxConfig) -> None:
        super().__init__(config, config.attention_probs_dropout_prob)
        size, reach, stride = config.hidden_size, config.pooling_window // 2, config.pooling_stride
        self.kernel, self.method, self.mixes = config.pooling_kernel, config.pooling_method, config.pooling_mix
        self.band = Band(reach // stride, (reach + 1 - self.kernel) // stride, (stride,) * self.heads, False)
        self.shares_weights, weighs = config.pooling_shares_weights, self.method.endswith("ldconv")
        if not self.shares_weights:
            self.query, self.key, self.value = (nn.Linear(size, size) for _ in range(3))
        self.key_pool, self.value_pool = (
            nn.Linear(size, self.heads * self.kernel, bias=False) if weighs else None for _ in range(2)
        )

    def forward(self, hidden: Tensor, first_level: LongformerSelfAttention, tokens: Tokens) -> Tensor:
        owner = first_level if self.shares_weights else self
        query, key, value = (self.by_head(x(hidden)) for x in (owner.query, owner.key, owner.value))
        query = first_level.turned(query, tokens.positions)
        key = first_level.turned(self._pooled(key, self.key_pool, tokens), tokens.positions + self.kernel // 2)
        return self.along_band(self.band, tokens, query, key, self._pooled(value, self.value_pool, tokens))

    def _pooled(self, x: Tensor, to_weights: nn.Module | None, tokens: Tokens) -> Tensor:
        steps = torch.arange(self.kernel, device=x.device)
        places = (tokens.places[:, None] + steps).expand(x.shape[0], -1, -1)
        members = ((tokens.read(tokens.real, places) & (places < x.shape[1])) | (steps == 0))[..., None]
        parts = tokens.read(x, places)  # [batch, length, kernel, heads, head_dim]
        if self.method == "max":
            return (parts + _to_add(members, x.dtype)[..., None]).amax(2)
        parts = parts * members[..., None].to(x.dtype)
        mean = parts.sum(2) / members.to(x.dtype).sum(2, keepdim=True)
        if to_weights is None:
            return mean
        summary = mean if self.method == "mean_ldconv" else parts[:, :, self.kernel // 2]
        scores = self.by_head(to_weights(summary.flatten(2))).transpose(2, 3) + _to_add(members, x.dtype)
        return (scores.softmax(2)[..., None] * parts).sum(2)


class ModernBertAttention(Attention):
    def __init__(self, config: ModernBertJaxConfig, number: int) -> None:
        super().__init__(config, config.attention_dropout)
        size, is_full = config.hidden_size, config.layer_types[number] == "full_attention"
        window = config.layer_windows if is_full else config.local_window or config.local_attention
        self.band = window and Band(window // 2, window // 2, (1,) * self.heads, is_full)
        self.rope_theta = config.global_rope_theta if is_full else config.local_rope_theta
        self.Wqkv, self.Wo = (nn.Linear(size, count * size, config.attention_bias) for count in (3, 1))

    def forward(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        query, key, value = map(self.by_head, self.Wqkv(hidden).chunk(3, dim=2))
        query, key = (_rotated(x, tokens.positions, self.rope_theta) for x in (query, key))
        if not self.band:
            mask = _to_add(tokens.real, query.dtype)[None, :, None]
            out = self.mixed(_heads_first(query), _heads_first(key), _heads_first(value), mask)
            out = out.permute(1, 2, 0, 3).flatten(2)
        else:
            out = self.along_band(self.band, tokens, query, key, value)
            if tokens.is_global is not None and self.band.is_first_level:
                rows = self.global_rows(tokens, tokens.read(query, tokens.global_places), key, value)
                out = self.with_rows(tokens, out, rows)
        return functional.dropout(self.Wo(out * tokens.real[..., None].to(out.dtype)), self.dropout_rate, self.training)


# The encoders. Their modules have the names of transformers' own.


def _named(**modules: nn.Module) -> nn.Module:
    holder = nn.Module()
    for name, module in modules.items():
        holder.add_module(name, module)
    return holder


class LongformerLayer(GradientCheckpointingLayer):
    def __init__(self, config: LongformerJaxConfig, number: int) -> None:
        super().__init__()
        size, wide = config.hidden_size, config.intermediate_size
        attended, self.output = (
            _named(dense=nn.Linear(inputs, size), LayerNorm=nn.LayerNorm(size, config.layer_norm_eps))
            for inputs in (size, wide)
        )
        self.attention = _named(self=LongformerSelfAttention(config, number), output=attended)
        self.intermediate = _named(dense=nn.Linear(size, wide))
        self.activation, self.dropout = ACT2FN[config.hidden_act], nn.Dropout(config.hidden_dropout_prob)

    def forward(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        attended = self.attention.output.dense(self.attention.self(hidden, tokens))
        hidden = self.attention.output.LayerNorm(hidden + self.dropout(attended))
        wide = self.activation(self.intermediate.dense(hidden))
        return self.output.LayerNorm(hidden + self.dropout(self.output.dense(wide)))


class ModernBertLayer(GradientCheckpointingLayer):
    def __init__(self, config: ModernBertJaxConfig, number: int) -> None:
        super().__init__()
        size, wide = config.hidden_size, config.intermediate_size
        self.attn_norm = _modern_norm(config) if number else nn.Identity()
        self.attn, self.mlp_norm = ModernBertAttention(config, number), _modern_norm(config)
        self.mlp = _named(Wi=nn.Linear(size, 2 * wide, config.mlp_bias), Wo=nn.Linear(wide, size, config.mlp_bias))
        self.activation, self.dropout = ACT2FN[config.hidden_activation], nn.Dropout(config.mlp_dropout)

    def forward(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        hidden = hidden + self.attn(self.attn_norm(hidden), tokens)
        wide, gate = self.mlp.Wi(self.mlp_norm(hidden)).chunk(2, dim=2)
        return hidden + self.mlp.Wo(self.dropout(self.activation(wide) * gate))


def _modern_norm(config: ModernBertJaxConfig) -> nn.Module:
    return nn.LayerNorm(config.hidden_size, config.norm_eps, bias=config.norm_bias)


class _Model(PreTrainedModel):
    supports_gradient_checkpointing = _supports_sdpa = True
    _no_split_modules: ClassVar = ["LongformerLayer", "ModernBertLayer"]  # type: ignore[misc]


class _Encoder(_Model):
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        global_attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        heads_globals: str = "none",
        **others: object,
    ) -> outputs.BaseModelOutputWithPooling:
        config = self.config
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass either input_ids or inputs_embeds.")
        if output_attentions:
            raise ValueError("This model does not keep its attention weights. longformer-jax gives them.")
        words = self.get_input_embeddings()(input_ids) if inputs_embeds is None else inputs_embeds
        ids = torch.full(words.shape[:2], -1, device=words.device) if input_ids is None else input_ids
        real = torch.ones_like(ids, dtype=torch.bool) if attention_mask is None else attention_mask != 0
        if global_attention_mask is None:
            is_text = ids != config.pad_token_id if attention_mask is None else real
            is_global = _global_tokens(config, ids, is_text, heads_globals)
        else:
            is_global = global_attention_mask != 0
        tokens = Tokens(config, real, is_global, position_ids)
        keeps_all = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        states = [self._embedded(words, ids, tokens, token_type_ids, position_ids)]
        for layer in self._layers():
            states.append(layer(states[-1] if keeps_all else states.pop(), tokens))
        states[-1], pooled = self._finished(states[-1], real)
        return outputs.BaseModelOutputWithPooling(states[-1], pooled, tuple(states) if keeps_all else None)


def _first_states(hidden: Tensor, real: Tensor) -> Tensor:
    return hidden.gather(1, _ends(real)[0][..., None].expand(-1, 1, hidden.shape[2]))[:, 0]


class LongformerModel(_Encoder):
    config_class, base_model_prefix = LongformerJaxConfig, "longformer"

    def __init__(self, config: LongformerJaxConfig, add_pooling_layer: bool = True) -> None:
        super().__init__(config)
        size, word_size = config.hidden_size, config.embedding_size or config.hidden_size
        self.embeddings = _named(
            word_embeddings=nn.Embedding(config.vocab_size, word_size, config.pad_token_id),
            token_type_embeddings=nn.Embedding(config.type_vocab_size, word_size),
            LayerNorm=nn.LayerNorm(word_size, config.layer_norm_eps),
            dropout=nn.Dropout(config.hidden_dropout_prob),
            projection=nn.Linear(word_size, size) if config.embedding_size else nn.Identity(),
        )
        if config.position_embedding_type == "absolute":
            rows = config.max_position_embeddings
            self.embeddings.position_embeddings = nn.Embedding(rows, word_size, config.pad_token_id)
        self.encoder = _named(layer=nn.ModuleList(LongformerLayer(config, n) for n in range(config.num_hidden_layers)))
        activation = ACT2FN[config.classifier_activation]
        self.pooler = _named(dense=nn.Linear(size, size), activation=activation) if add_pooling_layer else None
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings.word_embeddings

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.embeddings.word_embeddings = value

    def _embedded(
        self, words: Tensor, ids: Tensor, tokens: Tokens, types: Tensor | None, given: Tensor | None
    ) -> Tensor:
        config, own = self.config, self.embeddings
        if config.position_embedding_type == "absolute":
            limit = config.max_position_embeddings - config.pad_token_id - 1
            if given is None and not torch.compiler.is_exporting() and ids.shape[1] > limit:
                raise ValueError(f"The input has {ids.shape[1]:,} tokens, and the model takes {limit:,}. Cut it.")
            words = words + own.position_embeddings(_position_ids(config, ids, tokens) if given is None else given)
        words = words + own.token_type_embeddings(torch.zeros_like(ids) if types is None else types)
        return own.projection(own.dropout(own.LayerNorm(words)))

    def _layers(self) -> nn.ModuleList:
        return self.encoder.layer

    def _finished(self, hidden: Tensor, real: Tensor) -> tuple[Tensor, Tensor | None]:
        pooler = self.pooler
        return hidden, None if pooler is None else pooler.activation(pooler.dense(_first_states(hidden, real)))


class ModernBertModel(_Encoder):
    config_class, base_model_prefix = ModernBertJaxConfig, "model"

    def __init__(self, config: ModernBertJaxConfig, add_pooling_layer: bool = False) -> None:
        super().__init__(config)
        self.embeddings = _named(
            tok_embeddings=nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id),
            norm=_modern_norm(config),
            dropout=nn.Dropout(config.embedding_dropout),
        )
        self.layers = nn.ModuleList(ModernBertLayer(config, n) for n in range(config.num_hidden_layers))
        self.final_norm = _modern_norm(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings.tok_embeddings

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.embeddings.tok_embeddings = value

    def _embedded(self, words: Tensor, *_: object) -> Tensor:
        return self.embeddings.dropout(self.embeddings.norm(words))

    def _layers(self) -> nn.ModuleList:
        return self.layers

    def _finished(self, hidden: Tensor, real: Tensor) -> tuple[Tensor, None]:
        return self.final_norm(hidden), None


# The heads. A class takes its call from one of the first five, and its layers from its family.


class _WithHead(_Model):
    ENCODER: ClassVar[Callable[..., _Encoder]]
    GLOBALS: ClassVar[str] = "none"

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        setattr(self, self.base_model_prefix, type(self).ENCODER(config, self.GLOBALS == "second text"))
        self.dropout = nn.Dropout(
            getattr(config, "hidden_dropout_prob", None) or getattr(config, "classifier_dropout", 0)
        )
        self._add_head(config, config.hidden_size)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        global_attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **others: object,
    ) -> WithLogits:
        given = (input_ids, attention_mask, token_type_ids, position_ids, global_attention_mask, inputs_embeds)
        logits, states = self._logits_and_states(given, others)
        return self.OUTPUT(None if labels is None else self._loss(logits, labels), logits, states)

    def _logits_and_states(self, given: Inputs, others: dict[str, object]) -> tuple[Tensor, States]:
        out = self.base_model(*given, **others | {"heads_globals": self.GLOBALS, "return_dict": True})
        real = torch.ones_like(out.last_hidden_state[..., 0]) if given[1] is None else given[1]
        return self._logits(out, real != 0), out.hidden_states

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


class _ForMaskedLM(_WithHead):
    OUTPUT = outputs.MaskedLMOutput


class _ForTokenClassification(_WithHead):
    OUTPUT = outputs.TokenClassifierOutput


class _ForSequenceClassification(_WithHead):
    OUTPUT, GLOBALS = outputs.SequenceClassifierOutput, "first token"

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        usual = "multi_label_classification" if labels.is_floating_point() else "single_label_classification"
        problem = self.config.problem_type or ("regression" if logits.shape[1] == 1 else usual)
        if problem == "single_label_classification":
            return super()._loss(logits, labels)
        loss = functional.mse_loss if problem == "regression" else functional.binary_cross_entropy_with_logits
        return loss(logits, labels.view_as(logits).to(logits.dtype))


class _ForMultipleChoice(_WithHead):
    OUTPUT, GLOBALS = outputs.MultipleChoiceModelOutput, "second text"

    def _logits_and_states(self, given: Inputs, others: dict[str, object]) -> tuple[Tensor, States]:
        logits, states = super()._logits_and_states(tuple(x if x is None else x.flatten(0, 1) for x in given), others)
        return logits.view(next(x for x in given if x is not None).shape[:2]), states


class _ForQuestionAnswering(_WithHead):
    GLOBALS = "first text"

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        global_attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        **others: object,
    ) -> outputs.QuestionAnsweringModelOutput:
        given = (input_ids, attention_mask, token_type_ids, position_ids, global_attention_mask, inputs_embeds)
        (logits, states), loss = self._logits_and_states(given, others), None
        if start_positions is not None and end_positions is not None:
            places, length = torch.stack([start_positions.flatten(), end_positions.flatten()], dim=1), logits.shape[1]
            loss = functional.cross_entropy(logits, places.clamp(0, length), ignore_index=length)
        return outputs.QuestionAnsweringModelOutput(loss, logits[..., 0], logits[..., 1], states)


class _Longformer(_WithHead):
    config_class, base_model_prefix, ENCODER = LongformerJaxConfig, "longformer", LongformerModel
    _keys_to_ignore_on_load_unexpected: ClassVar = ["pooler"]  # type: ignore[misc]


class LongformerForMaskedLM(_ForMaskedLM, _Longformer):
    _tied_weights_keys: ClassVar = {  # type: ignore[misc]
        "lm_head.decoder.weight": "longformer.embeddings.word_embeddings.weight",
        "lm_head.decoder.bias": "lm_head.bias",
    }

    def _add_head(self, config: LongformerJaxConfig, size: int) -> None:
        word_size = config.embedding_size or size
        norm, decoder = nn.LayerNorm(word_size, config.layer_norm_eps), nn.Linear(word_size, config.vocab_size)
        self.lm_head = _named(dense=nn.Linear(size, word_size), layer_norm=norm, decoder=decoder)
        self.lm_head.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head.decoder

    def set_output_embeddings(self, decoder: nn.Linear) -> None:
        self.lm_head.decoder, self.lm_head.bias = decoder, decoder.bias

    def _logits(self, out: outputs.BaseModelOutputWithPooling, real: Tensor) -> Tensor:
        return self.lm_head.decoder(self.lm_head.layer_norm(functional.gelu(self.lm_head.dense(out.last_hidden_state))))


class LongformerForSequenceClassification(_ForSequenceClassification, _Longformer):
    def _add_head(self, config: LongformerJaxConfig, size: int) -> None:
        self.classifier = _named(dense=nn.Linear(size, size), out_proj=nn.Linear(size, config.num_labels))
        self.activation = ACT2FN[config.classifier_activation]

    def _logits(self, out: outputs.BaseModelOutputWithPooling, real: Tensor) -> Tensor:
        summary = self.activation(self.classifier.dense(self.dropout(_first_states(out.last_hidden_state, real))))
        return self.classifier.out_proj(self.dropout(summary))


class LongformerForTokenClassification(_ForTokenClassification, _Longformer):
    def _add_head(self, config: LongformerJaxConfig, size: int) -> None:
        self.classifier = nn.Linear(size, config.num_labels)

    def _logits(self, out: outputs.BaseModelOutputWithPooling, real: Tensor) -> Tensor:
        return self.classifier(self.dropout(out.last_hidden_state))


class LongformerForQuestionAnswering(_ForQuestionAnswering, _Longformer):
    def _add_head(self, config: LongformerJaxConfig, size: int) -> None:
        self.qa_outputs = nn.Linear(size, 2)

    def _logits(self, out: outputs.BaseModelOutputWithPooling, real: Tensor) -> Tensor:
        return self.qa_outputs(out.last_hidden_state)


class LongformerForMultipleChoice(_ForMultipleChoice, _Longformer):
    def _add_head(self, config: LongformerJaxConfig, size: int) -> None:
        self.classifier = nn.Linear(size, 1)

    def _logits(self, out: outputs.BaseModelOutputWithPooling, real: Tensor) -> Tensor:
        return self.classifier(self.dropout(out.pooler_output))


class _ModernBert(_WithHead):
    config_class, base_model_prefix, ENCODER = ModernBertJaxConfig, "model", ModernBertModel

    def _add_head(self, config: ModernBertJaxConfig, size: int) -> None:
        self.head = _named(dense=nn.Linear(size, size, config.classifier_bias), norm=_modern_norm(config))
        self.activation = ACT2FN[config.classifier_activation]
        if isinstance(self, _ForMaskedLM):
            self.decoder = nn.Linear(size, config.vocab_size, config.decoder_bias)
        else:
            self.classifier = nn.Linear(size, {"first text": 2, "second text": 1}.get(self.GLOBALS, config.num_labels))

    def _logits(self, out: outputs.BaseModelOutputWithPooling, real: Tensor) -> Tensor:
        hidden: Tensor = out.last_hidden_state
        if self.GLOBALS in ("first token", "second text"):  # it scores a whole text
            shares = real.to(hidden.dtype) / real.sum(1, keepdim=True).clamp(min=1)
            is_mean = self.config.classifier_pooling == "mean"
            hidden = (hidden * shares[..., None]).sum(1) if is_mean else _first_states(hidden, real)
        hidden = self.head.norm(self.activation(self.head.dense(hidden)))
        return self.decoder(hidden) if isinstance(self, _ForMaskedLM) else self.classifier(self.dropout(hidden))


class ModernBertForMaskedLM(_ForMaskedLM, _ModernBert):
    _tied_weights_keys: ClassVar = {"decoder.weight": "model.embeddings.tok_embeddings.weight"}  # type: ignore[misc]

    def get_output_embeddings(self) -> nn.Module:
        return self.decoder

    def set_output_embeddings(self, decoder: nn.Linear) -> None:
        self.decoder = decoder


class ModernBertForSequenceClassification(_ForSequenceClassification, _ModernBert):
    pass


class ModernBertForTokenClassification(_ForTokenClassification, _ModernBert):
    pass


class ModernBertForQuestionAnswering(_ForQuestionAnswering, _ModernBert):
    pass


class ModernBertForMultipleChoice(_ForMultipleChoice, _ModernBert):
    pass
