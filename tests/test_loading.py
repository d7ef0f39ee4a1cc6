"""`load` and the whole path, on the CPU runner."""

import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as TensorType

import cudarun
from cudarun import CheckpointError, DeviceError, RequestError, Sampling, loading
from cudarun.llm import session_of
from tests.checkpoint.helpers import save_gguf
from tests.engine.fake_runner import TEMPLATE, FakeRunner, byte_backend
from tests.tiny import save_tiny


def save_with_text(folder):
    """A tiny model with a tokenizer of bytes and a chat template."""
    model = save_tiny(folder, "qwen3_moe")
    byte_backend().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_with_text(folder)


@pytest.fixture(scope="module")
def llm(tiny):
    with cudarun.load(tiny[0], device="cpu", weights="bf16", max_batch=4) as llm:
        yield llm


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse(index=0):
        raise DeviceError(f"no GPU {index}; buy one")

    monkeypatch.setattr("cudarun.cuda.driver.gpu.Gpu", refuse)
    loading._warn_once.cache_clear()


def test_logits_scores_and_greedy_tokens_agree_with_transformers(tiny, llm):
    prompt = "The same answer by every path. " * 10
    out, sibling = llm.generate(prompt, B=2, max_tokens=8, top_logprobs=2)
    ids = out.prompt_token_ids + out.token_ids
    wanted = tiny[1](torch.tensor([ids])).logits[0]
    logprobs = wanted.log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy()
    assert np.median(np.abs(llm.logits(ids) - wanted.numpy())) < 0.01
    (score,) = llm.score(ids)
    assert np.median(np.abs(score.logprobs - logprobs)) < 0.01
    np.testing.assert_allclose(out.logprobs, score.logprobs[-8:], atol=1e-3)
    assert out.token_ids == sibling.token_ids == wanted[-9:-1, :257].argmax(-1).tolist()
    assert out.text == llm.tokenizer.decode(out.token_ids)


@pytest.mark.parametrize("keywords", [{"temperature": 1e-4}, {"temperature": 1, "top_p": 1e-4}])
def test_a_tiny_temperature_or_top_p_gives_the_greedy_token(llm, keywords):
    assert llm.generate("a", max_tokens=6, **keywords)[0].text == llm.generate("a", max_tokens=6)[0].text


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_token_ids_may_come_in_arrays_and_tensors(llm, array):
    for prompt in array([97, 98]), array([[97, 98]]), [array([97, 98])]:
        (out,) = llm.generate(prompt, max_tokens=1, stop_token_ids=array([5]))
        assert out.prompt_token_ids == [97, 98]
    assert llm.tokenizer.decode(array([97, 98])) == "ab"
    for call in llm.generate, llm.tokenizer.decode, lambda ids: Sampling(stop_token_ids=ids):
        for ids in array(97), array([97.0]):
            with pytest.raises(RequestError, match="must be"):
                call(ids)


def test_top_k_above_the_vocabulary_filters_nothing(llm):
    settings = Sampling(max_tokens=6, temperature=1, seed=0)
    assert llm.generate("a", sampling=settings, top_k=10**6) == llm.generate("a", sampling=settings)


def test_greedy_seeded_and_unseeded_rows_act_in_a_batch_as_they_do_alone(llm):
    samplings = [Sampling(), Sampling(temperature=1, seed=0), Sampling(temperature=1, frequency_penalty=1)]
    for out, sampling in zip(
        llm.generate(["a"] * 3, sampling=samplings, max_tokens=6), samplings, strict=True
    ):
        assert llm.generate("a", sampling=sampling, max_tokens=6, seed=out.seed)[0].token_ids == out.token_ids


def test_ids_beyond_the_tokenizer_are_never_sampled(llm):
    assert 258 not in llm.generate("a", max_tokens=3, logit_bias={258: 100})[0].token_ids


def test_auto_falls_back_to_the_cpu_with_one_warning_and_cuda_never_does(tiny, no_gpu):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert cudarun.load(tiny[0]).generate("a", max_tokens=1)
        cudarun.load(tiny[0])
    assert ["no GPU 0; buy one" in str(warning.message) for warning in caught] == [True]
    assert caught[0].filename == __file__
    with pytest.raises(DeviceError, match="no GPU 3"):
        cudarun.load(tiny[0], device="cuda:3")


@pytest.mark.filterwarnings("ignore:running on the CPU")
def test_generate_loads_its_model_once(tiny, no_gpu, monkeypatch):
    monkeypatch.setenv("CUDARUN_MODEL", str(tiny[0]))
    monkeypatch.setattr(loading, "_last_model", {})
    assert len(cudarun.generate("a", 3, max_tokens=1)) == 3
    cudarun.generate("a", model=str(tiny[0]), max_tokens=1)
    assert [session_of(llm).engine.counters().requests for llm in loading._last_model.values()] == [2]
    session_of(loading._last_model[str(tiny[0])]).engine.failure = DeviceError("out of memory")
    assert cudarun.generate("a", max_tokens=1)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"device": "cpu"}, r"load\(model, device="), ({"max_token": 1}, "did you mean 'max_tokens'")],
)
def test_generate_checks_its_keywords_before_it_loads(tmp_path, keywords, message):
    with pytest.raises(RequestError, match=message):
        cudarun.generate("a", model=tmp_path / "absent", **keywords)


@pytest.mark.parametrize(
    ("kind", "weights", "notices"),
    [("Q8_0", "auto", 0), ("Q4_0", "auto", 0), ("Q4_0", "q8_0", 1), ("Q4_1", "auto", 1)],
)
def test_converted_weights_get_one_notice_with_their_size(tmp_path, monkeypatch, kind, weights, notices):
    path = save_gguf(tmp_path, save_tiny(tmp_path, "llama"), types=lambda name: TensorType[kind])
    runner = FakeRunner()
    runner.weight_bytes = 32_500_000_000
    monkeypatch.setattr(loading, "CpuRunner", lambda *arguments: runner)
    with warnings.catch_warnings(record=True, action="always") as caught:
        cudarun.load(path, device="cpu", weights=weights)
    assert ["32.50 GB of host memory" in str(warning.message) for warning in caught] == [True] * notices
    assert all(warning.filename == __file__ for warning in caught)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "gpu"),
        ("device", "cuda:-1"),
        ("weights", "q4"),
        ("kv_cache", None),
        ("max_context", 0),
        ("max_context", 513),
        ("max_batch", 0),
        ("gpu_memory_fraction", 90),
        ("prefix_cache", "no"),
        ("revision", 3),
        ("kernel_dir", "no such folder"),
        ("model", 3),
    ],
)
def test_a_bad_option_is_refused_by_name(tiny, name, value):
    with pytest.raises(RequestError, match=name):
        cudarun.load(**{"model": tiny[0], "device": "cpu", name: value})


def test_a_context_that_was_asked_for_and_does_not_fit_gets_a_warning(tiny, monkeypatch):
    monkeypatch.setattr(loading, "CpuRunner", lambda *arguments: FakeRunner(max_pages=2))
    with pytest.warns(UserWarning, match="room for 128 tokens"):
        cudarun.load(tiny[0], device="cpu", max_context=200)


def test_kernel_dir_on_the_cpu_gets_a_warning(tiny, tmp_path):
    with pytest.warns(UserWarning, match="kernel_dir has no effect on the CPU") as caught:
        cudarun.load(tiny[0], device="cpu", kernel_dir=tmp_path)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("function", "keyword", "cure"),
    [
        ("load", "max_model_len", "did you mean 'max_context'"),
        ("load", "dtype", "the keywords are model, device,"),
        ("generate", "n", "did you mean 'B'"),
        ("Sampling", "max_new_tokens", "did you mean 'max_tokens'"),
        ("Sampling", "n", "the keywords are max_tokens,"),
        ("llm.generate", "n", "did you mean 'B'"),
        ("llm.generate", "num_tokens", "the keywords are"),
        ("llm.stream", "top_n", "the keywords are"),
        ("llm.chat", "chat_template_kwargs", "did you mean 'template_kwargs'"),
        ("llm.score", "top_logprob", "did you mean 'top_logprobs'"),
        (
            "llm.score",
            "temperature",
            "the keywords are prompt, top_logprobs, continuations, logprob_token_ids$",
        ),
        ("llm.logits", "B", "the keywords are prompt$"),
        ("llm.trace", "layer", "the keywords are prompt$"),
        ("llm.profile", "b", "did you mean 'B'"),
    ],
)
def test_an_unknown_keyword_is_refused_and_only_its_true_name_is_suggested(llm, function, keyword, cure):
    owner, _, name = function.rpartition(".")
    with pytest.raises(RequestError, match=f"unknown keyword '{keyword}'; {cure}") as caught:
        getattr(llm if owner else cudarun, name)("a", **{keyword: 1})
    assert isinstance(caught.value, TypeError)


def test_the_tokenizer_and_every_op_refuse_an_unknown_keyword(llm):
    ops = [getattr(cudarun.ops, name) for name in cudarun.ops.__all__ if name.islower()]
    for function in llm.tokenizer.encode, llm.tokenizer.decode, *ops:
        with pytest.raises(RequestError, match="unknown keyword 'colour'; the keywords are"):
            function(colour=1)


def test_a_missing_model_is_a_checkpoint_error(tmp_path):
    with pytest.raises(CheckpointError, match="absent"):
        cudarun.load(tmp_path / "absent", device="cpu")


def test_a_script_imports_no_cupy_or_torch_and_exits_with_a_stream_still_running(tiny):
    script = (
        "import sys, cudarun\n"
        "stream = cudarun.load(sys.argv[1], device='cpu').stream('a', B=500, max_tokens=500)\n"
        "next(stream)\n"
        "print({'cupy', 'torch'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script, tiny[0]], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "set()\n", "")


def test_importing_in_a_notebook_without_ipywidgets_is_silent():
    script = (
        "import sys, types\n"
        "shell = types.SimpleNamespace(get_ipython=object)\n"
        "sys.modules['ipykernel.zmqshell'] = sys.modules['IPython'] = shell\n"
        "sys.modules['ipywidgets'] = None\n"
        "import cudarun, cudarun.cuda.weights, cudarun.checkpoint.hub\n"
        "print('tqdm.notebook' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("True\n", "")
