"""When a conversation returns, as a mixture of delays that a small network sets from its traits.

A conversation never returns, or returns after one of a few delays, each logistic in the logarithm
of time. The network gives each one's weight, middle and sharpness. So it learns what a product of
factors can't: that a longer reply moves a return later, or that two traits matter only together.

It starts from noise, never from a trace, and follows the censored likelihood by Adam.
"""

import base64
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier.policy.eviction.ages import EDGES, WIDTHS
from kvtier.policy.eviction.learned.features import STEPS_PER_UNIT, TRAITS
from kvtier.policy.eviction.learned.sample import Batch, Bytes, RequestSample
from kvtier.policy.state import State

Singles = NDArray[np.float32]

_DELAYS = 6
_HIDDEN = 32
_OUTPUTS = 3 * _DELAYS
_INPUTS = TRAITS + 1
# BLAS starts its threads for a larger product, and they spin on every core.
BATCH_ROWS = 128
_LEARNING_RATE = 0.015
# The precision of the weights' Gaussian priors.
_HIDDEN_PRIOR, _OUTPUT_PRIOR = 0.5, 5.0
# Forecasts go by the mean of about so many steps' weights, which takes out the steps' noise.
_AVERAGED_STEPS = 50
_LOG_EDGES = np.log1p(EDGES).astype(np.float32)[:, None]
_WIDTHS = WIDTHS.astype(np.float32)[:, None]
_LOWEST = np.repeat(np.array([-15, -30, -2], np.float32), _DELAYS)[:, None]
_HIGHEST = np.repeat(np.array([15, 30, 3], np.float32), _DELAYS)[:, None]


class _Layers(NamedTuple):
    """Views of one vector. The last input is always 1."""

    all: Singles
    hidden: Singles
    direct: Singles
    output: Singles


class _Delays(NamedTuple):
    """A row for each delay, and a column for each conversation."""

    odds: Singles
    """Against never returning."""
    middle: Singles
    sharpness: Singles


class Mixture:
    def __init__(self, seed: int = 0) -> None:
        self.steps = 0
        self._weights, self._mean, self._gradient, self._precision = (_layers() for _ in range(4))
        self._momentum, self._power = np.zeros((2, len(self._weights.all)), np.float32)
        self._adam_steps = 0
        self._centre = np.zeros(TRAITS, np.float32)
        self._centre_rows = np.zeros(TRAITS, np.float32)
        hidden, direct = self._weights.hidden, self._weights.direct
        hidden[:] = np.random.default_rng(seed).normal(0, 2 / _INPUTS**0.5, hidden.shape)
        # Untrained, the delays are spread evenly from seconds to hours, so the oldest ranks last.
        direct[:, -1] = np.concatenate(
            (np.full(_DELAYS, -1.5), np.linspace(1, 10, _DELAYS), np.full(_DELAYS, 0.3))
        )
        self._mean.all[:] = self._weights.all
        self._prior = np.zeros_like(self._weights.all)
        self._precision.hidden[:, :-1] = _HIDDEN_PRIOR
        self._precision.direct[:, :-1] = self._precision.output[:] = _OUTPUT_PRIOR

    def rates(self, traits: Bytes, first: int, bins: int) -> Singles:
        """Reuses per second in the age bins `first..bins` (rows), for each row of traits."""
        if len(traits) > BATCH_ROWS:
            parts = (traits[at : at + BATCH_ROWS] for at in range(0, len(traits), BATCH_ROWS))
            return np.hstack([self.rates(part, first, bins) for part in parts])
        odds, middle, sharpness = _forward(self._mean, self._inputs(traits))[1]
        late = _LOG_EDGES[first : bins + 1] - middle[:, None]
        late *= sharpness[:, None]
        np.exp(np.minimum(late, 40, out=late), out=late)
        late += 1
        waiting = np.add.reduce(np.divide(odds[:, None], late, out=late))
        rates: Singles = np.log1p((waiting[:-1] - waiting[1:]) / (1 + waiting[1:]))
        rates /= _WIDTHS[first:bins]
        return rates

    def learn(self, sample: RequestSample, now: float) -> None:
        """One step. The more rows the sample has, the less the prior counts."""
        batch, rows = sample.draw(BATCH_ROWS, now), len(sample)
        if not len(batch.traits):
            return
        self._recentre(batch.traits)
        inputs, weights, gradient = self._inputs(batch.traits), self._weights, self._gradient
        hidden, delays = _forward(weights, inputs)
        errors = _errors(delays, batch) / len(batch.traits)
        np.matmul(errors, hidden.T, out=gradient.output)
        np.matmul(errors, inputs.T, out=gradient.direct)
        np.matmul((weights.output.T @ errors) * (hidden > 0), inputs.T, out=gradient.hidden)
        slope = gradient.all + self._precision.all * (weights.all - self._prior) / rows
        self.steps += 1
        self._adam_steps += 1
        self._momentum += (slope - self._momentum) / 10
        self._power += (slope * slope - self._power) / min(self._adam_steps, 100)
        weights.all[:] -= _LEARNING_RATE * self._momentum / (np.sqrt(self._power) + 1e-4)
        averaged_steps = min(1 + self.steps / 8, _AVERAGED_STEPS)
        self._mean.all[:] += (weights.all - self._mean.all) / averaged_steps
        # A weight that only the prior moves would shrink to a subnormal number, which is slow.
        if not self.steps % 64:
            for vector in (weights.all, self._mean.all, self._momentum, self._power):
                vector[abs(vector) < 1e-12] = 0

    def _recentre(self, traits: Bytes) -> None:
        """Each input is centred on its mean, so an unknown trait counts as a usual one."""
        known = np.count_nonzero(traits, axis=0)
        self._centre_rows = np.minimum(self._centre_rows + known, 500 * BATCH_ROWS, dtype="f4")
        excess = traits.sum(axis=0) - known * self._centre
        self._centre += excess / np.maximum(self._centre_rows, 1)

    def _inputs(self, traits: Bytes) -> Singles:
        inputs = np.ones((len(traits), _INPUTS), np.float32)
        inputs[:, :-1] = (traits - self._centre) * (traits > 0) / STEPS_PER_UNIT
        return inputs.T

    def dump(self) -> State:
        numbers = np.concatenate((self._mean.all, self._centre, self._centre_rows)).astype("<f4")
        return {"steps": self.steps, "weights": base64.b64encode(numbers.tobytes()).decode()}

    def load(self, saved: State) -> None:
        """The saved weights become the prior, so the first few requests don't undo them."""
        numbers = np.frombuffer(base64.b64decode(saved["weights"], validate=True), "<f4")
        self._prior[:], self._centre[:], self._centre_rows[:] = np.split(
            numbers, [-2 * TRAITS, -TRAITS]
        )
        self.steps = int(saved["steps"])
        if self.steps < 0 or not (abs(numbers) < 1e5).all():
            raise ValueError("a weight is out of range")
        self._weights.all[:] = self._mean.all[:] = self._prior
        self._precision.all[:] = 10 * _OUTPUT_PRIOR


def _layers() -> _Layers:
    shapes = (_HIDDEN, _INPUTS), (_OUTPUTS, _INPUTS), (_OUTPUTS, _HIDDEN)
    ends = np.cumsum([rows * columns for rows, columns in shapes])
    vector = np.zeros(ends[-1], np.float32)
    return _Layers(vector, *map(np.reshape, np.split(vector, ends[:-1]), shapes))


def _forward(weights: _Layers, inputs: Singles) -> tuple[Singles, _Delays]:
    hidden = np.maximum(weights.hidden @ inputs, 0)
    outputs = weights.output @ hidden + weights.direct @ inputs
    np.minimum(np.maximum(outputs, _LOWEST, out=outputs), _HIGHEST, out=outputs)
    odds, middle, sharpness = outputs.reshape(3, _DELAYS, -1)
    return hidden, _Delays(np.exp(odds), middle, np.exp(sharpness))


def _errors(delays: _Delays, batch: Batch) -> Singles:
    """The gradient of minus the log-likelihood, by the network's outputs.

    A row's reused share counts the density at its age, and the rest the chance of waiting so long.
    """
    odds, middle, sharpness = delays
    reused = batch.reused.astype(np.float32)
    ages = np.log1p(np.array((batch.reuse_ages_seconds, batch.waited_seconds), np.float32))
    late = (ages[:, None] - middle) * sharpness
    ended, passed = 0.5 + 0.5 * np.tanh(0.5 * late)
    # How much of each row falls to each delay.
    came = odds * sharpness * ended * (1 - ended) + 1e-12
    came *= reused / came.sum(axis=0)
    waits = odds * (1 - passed)
    waits *= (1 - reused) / (1 + waits.sum(axis=0))
    early, overdue = came * (2 * ended - 1), waits * passed
    errors: Singles = np.concatenate(
        (
            odds / (1 + odds.sum(axis=0)) - came - waits,
            -(early + overdue) * sharpness,
            early * late[0] + overdue * late[1] - came,
        )
    )
    return errors
