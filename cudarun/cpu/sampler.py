"""From one row of logits to a token: the arithmetic that the sampling kernels follow too."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cudarun.protocol import GREEDY_BELOW, Floats, Ints
from cudarun.sampling import Sampling

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def sample(
    logits: Floats,
    sampling: Sampling,
    seed: int,
    position: int,
    prompt: Ints | Sequence[int] = (),
    generated: Ints | Sequence[int] = (),
    mask: Ints | None = None,
) -> int:
    """Draws the token that follows the row at `position`. Pass only the logits of ids that may be drawn."""
    scores = penalize(logits, sampling, prompt, generated)
    if mask is not None:
        allowed = np.unpackbits(mask.view(np.uint8), count=len(scores), bitorder="little")
        scores[allowed == 0] = -np.inf
    if sampling.temperature < GREEDY_BELOW:
        return int(scores.argmax())
    scores /= np.float32(sampling.temperature)
    ids = candidates(scores, sampling)
    return int(ids[(scores[ids] + gumbel_noise(seed, position, ids)).argmax()])


def penalize(
    logits: Floats, sampling: Sampling, prompt: Ints | Sequence[int], generated: Ints | Sequence[int]
) -> Floats:
    """A copy of the logits with the bias and the three penalties applied."""
    scores, size = logits.astype(np.float32), len(logits)

    def count(ids: Ints | Sequence[int]) -> Floats:
        return np.bincount(np.asarray(ids, np.intp), minlength=size)[:size].astype(np.float32)

    for token, bias in (sampling.logit_bias or {}).items():
        if token < size:
            scores[token] += np.float32(bias)
    if sampling.repetition_penalty != 1:
        seen, penalty = count(prompt) + count(generated) > 0, np.float32(sampling.repetition_penalty)
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        counts = count(generated)
        scores -= np.float32(sampling.presence_penalty) * (counts > 0)
        scores -= np.float32(sampling.frequency_penalty) * counts
    return scores


def candidates(scores: Floats, sampling: Sampling) -> NDArray[np.intp]:
    """The ids, in ascending order, that survive top-k, top-p and min-p. Scores include the temperature."""
    mass = np.exp(scores.astype(np.float64) - scores.max())
    ids = np.arange(len(scores))
    if sampling.top_k or sampling.top_p < 1:
        ids = best_ids(scores, sampling.top_k or len(scores))
        if sampling.top_p < 1:
            running = np.cumsum(mass[ids])
            ids = ids[: np.searchsorted(running, sampling.top_p * running[-1]) + 1]
        ids = np.sort(ids)
    return np.compress(mass[ids] >= sampling.min_p, ids)


def best_ids(scores: Floats, count: int) -> NDArray[np.intp]:
    """The `count` best ids, best first, with ties to the lower id."""
    count = min(count, len(scores))
    ids = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return ids[np.argsort(-scores[ids], kind="stable")[:count]]


def gumbel_noise(seed: int, position: int, ids: NDArray[np.intp]) -> Floats:
    """Noise that depends on (seed, position, id) alone. The argmax of scores plus noise is a sample."""
    key = _mix(np.uint64(seed) + GOLDEN_GAMMA * np.array([position + 1], np.uint64))
    bits = _mix(key + GOLDEN_GAMMA * (ids + 1).astype(np.uint64)) >> np.uint64(32)
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * 2**-32, 1 - 2**-24)
    noise: Floats = -np.log(-np.log1p(-uniform))
    return noise


def log_softmax(logits: Floats) -> Floats:
    """The logprob of every id in one row."""
    shifted: Floats = logits - logits.max()
    return shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))


def _mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


def rival_ids(logits: Floats, sampling: Sampling) -> list[int]:
    """The best tokens and the named ones, the likeliest first."""
    best = best_ids(logits, sampling.top_logprobs).tolist() if sampling.top_logprobs else []
    return sorted({*best, *sampling.logprob_token_ids}, key=lambda token: (-logits[token], token))
