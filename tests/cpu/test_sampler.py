import math

import numpy as np
import pytest

from cudarun.cpu.sampler import candidates, gumbel_noise, log_softmax, penalize, sample
from cudarun.sampling import Sampling

PROBABILITIES = np.array([0.1, 0.4, 0.2, 0.2, 0.1])
LOGITS = np.log(PROBABILITIES).astype(np.float32)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 2}, [1, 2]),
        ({"top_k": 99}, [0, 1, 2, 3, 4]),
        ({"top_p": 1e-4}, [1]),
        ({"top_p": 0.59}, [1, 2]),
        ({"top_p": 0.61}, [1, 2, 3]),
        ({"top_k": 3, "top_p": 0.7}, [1, 2]),
        ({"min_p": 0.3}, [1, 2, 3]),
        ({"min_p": 1}, [1]),
    ],
)
def test_filters_keep_the_best_tokens_with_ties_to_the_lower_id(settings, kept):
    assert candidates(LOGITS, Sampling(**settings)).tolist() == kept


def test_top_p_drops_a_token_once_the_better_ones_reach_it_exactly():
    assert candidates(np.zeros(4, np.float32), Sampling(top_p=0.5)).tolist() == [0, 1]


def test_bias_comes_first_and_only_repetition_counts_the_prompt():
    sampling = Sampling(
        logit_bias={0: 3, 9: 1}, repetition_penalty=2, presence_penalty=1, frequency_penalty=0.25
    )
    scores = penalize(np.array([-1, -1, 4, 4], np.float32), sampling, prompt=[0, 1, 9], generated=[2, 2])
    assert scores.tolist() == [1, -2, 0.5, 4]


@pytest.mark.parametrize("temperature", [0, 1e-4])
def test_a_low_temperature_takes_the_best_token(temperature):
    assert {sample(LOGITS, Sampling(temperature=temperature), seed, 0) for seed in range(20)} == {1}


def test_samples_follow_the_tempered_distribution():
    sampling, expected = Sampling(temperature=0.5), PROBABILITIES**2 / (PROBABILITIES**2).sum()
    draws = [sample(LOGITS, sampling, seed, position) for seed in range(60) for position in range(60)]
    np.testing.assert_allclose(np.bincount(draws) / len(draws), expected, atol=0.025)


@pytest.mark.parametrize("seed", [0, 2**64 - 1])
def test_noise_is_splitmix64_of_seed_position_and_id(seed):
    def split_mix(state, index):
        z = (state + 0x9E3779B97F4A7C15 * (index + 1)) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            z = (z ^ z >> shift) * factor % 2**64
        return z

    assert split_mix(0, 0) == 0xE220A8397B1DCDAF
    uniforms = [((split_mix(split_mix(seed, 7), token) >> 32) + 0.5) / 2**32 for token in range(50)]
    noise = gumbel_noise(seed, 7, np.arange(50))
    assert noise.dtype == np.float32
    np.testing.assert_allclose(noise, [-math.log(-math.log1p(-v)) for v in uniforms], atol=1e-5)


def test_log_softmax_survives_large_logits():
    np.testing.assert_allclose(log_softmax(LOGITS + 500), LOGITS, atol=1e-4)
