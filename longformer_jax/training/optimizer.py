"""Turns gradients into new weights: clipping, Adam or the user's transformation, weight decay and the learning rate."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree
from ml_collections import ConfigDict

from longformer_jax.errors import UsageError, first_line
from longformer_jax.models.pretrained import Params
from longformer_jax.tasks.task import Stage

logger = logging.getLogger(__name__)

State = dict[str, PyTree]  # as a checkpoint holds it: `count`, and Adam's `mu` and `nu` or another's numbered arrays


class Optimizer:
    """Its parts are applied apart, so that the stored state is the transformation's alone and holds no schedule."""

    def __init__(self, settings: ConfigDict, trainable: Params) -> None:
        self.settings, self.shapes = settings, {name: (x.shape, x.dtype) for name, x in trainable.items()}
        self.transform = settings.transform or optax.scale_by_adam(settings.b1, settings.b2, settings.eps)

    def init(self) -> State:
        return self._stored(self._first_state(), jnp.zeros((), jnp.int32))

    def update(
        self, gradients: Params, state: State, params: Params, learning_rate: jax.Array | float
    ) -> tuple[Params, State]:
        settings = self.settings
        if settings.clip_norm is not None:
            gradients, _ = optax.clip_by_global_norm(settings.clip_norm).update(gradients, optax.EmptyState())  # type: ignore[assignment]
        updates, own = self.transform.update(gradients, self._own(state), params)
        if sum(self.response[:2]) < 0:
            updates = optax.tree.scale(-1.0, updates)
        decay = optax.add_decayed_weights(settings.weight_decay, mask={name: x.ndim == 2 for name, x in params.items()})
        updates, _ = decay.update(updates, decay.init(params), params)
        return optax.apply_updates(params, optax.tree.scale(-learning_rate, updates)), self._stored(
            own, state["count"] + 1
        )

    @property
    def response(self) -> tuple[float, ...]:
        """The user's transformation's mean updates on three toy steps. They show its sign, and tell it from another."""
        if self.settings.transform is None:
            return ()
        return _response(self.transform, tuple((name, len(shape)) for name, (shape, _) in self.shapes.items()))

    def _first_state(self) -> optax.OptState:
        return self.transform.init({name: jnp.zeros(*shape) for name, shape in self.shapes.items()})

    def _stored(self, own: optax.OptState, count: jax.Array) -> State:
        if self.settings.transform is None:
            return own._asdict()
        return {"count": count} | {str(number): array for number, array in enumerate(jax.tree.leaves(own))}

    def _own(self, state: State) -> optax.OptState:
        if self.settings.transform is None:
            return optax.ScaleByAdamState(**state)
        shapes, structure = jax.tree.flatten(jax.eval_shape(self._first_state))
        return jax.tree.unflatten(structure, [state[str(number)] for number in range(len(shapes))])


def learning_rate_schedule(stage: Stage, decay_power: float) -> optax.Schedule:
    """A linear warm-up, then constant or decaying to `final_learning_rate`. It takes the run's step, from 0."""
    peak, warmup, final = float(stage.learning_rate), stage.warmup_steps, stage.final_learning_rate
    steps = max(1, stage.steps - warmup)
    if stage.schedule == "cosine":
        schedule = optax.cosine_decay_schedule(peak, steps, alpha=(final or 0) / (peak or 1))
    else:
        schedule = optax.polynomial_schedule(peak, peak if final is None else float(final), decay_power, steps)
    if warmup:
        # Starts one increment above 0, so that no step is wasted.
        schedule = optax.join_schedules([optax.linear_schedule(peak / warmup, peak, warmup - 1), schedule], [warmup])
    return lambda step: schedule(step - stage.first_step)


@functools.cache
def _response(transform: optax.GradientTransformation, ranks: tuple[tuple[str, int], ...]) -> tuple[float, ...]:
    def respond() -> jax.Array:
        params: Params = {name: jnp.full((2,) * rank, 0.5) for name, rank in ranks}

        def step(state: optax.OptState, gradient: jax.Array) -> tuple[optax.OptState, jax.Array]:
            updates, state = transform.update(optax.tree.scale(gradient, params), state, params)
            return state, jnp.stack([update.mean() for update in jax.tree.leaves(updates)]).mean()

        state, means = transform.init(params), []
        for gradient in (2.0, 1.0, -1.0):
            state, mean = jax.jit(step)(state, gradient)
            means.append(mean)
        return jnp.stack(means)

    try:
        response = tuple(np.asarray(respond()).tolist())
    except TypeError as error:  # as from a line search, which wants the loss's function
        raise UsageError(f"optimizer.transform needs more than gradients and weights ({first_line(error)}).") from None
    if sum(response[:2]) < 0:
        logger.warning("optimizer.transform has a learning rate, and stages.learning_rate multiplies it. Make one 1.")
    return response
