"""update_weights on the CPU runner: names, layouts, checks, and its turn among other calls."""

import threading

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch

from cudarun import RequestError
from cudarun.llm import session_of
from tests.checkpoint.helpers import F32, IDS, read_tensors, save_gguf
from tests.checkpoint.published import CONVERTED, save_published
from tests.tiny import ALL_FAMILIES
from tests.updating.helpers import assert_same_logits, on_cpu, save_old_and_new

NORM, HEAD, EMBEDDING = "model.norm.weight", "lm_head.weight", "model.embed_tokens.weight"
QUERY, EXPERTS = "model.layers.0.self_attn.q_proj.weight", "model.layers.1.mlp.experts"


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_old_and_new(tmp_path_factory.mktemp("moe"), "qwen3_moe")


@pytest.fixture
def llm(moe):
    with on_cpu(moe.old) as llm:
        yield llm


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_a_model_s_parameters_and_its_file_s_tensors_both_equal_a_fresh_load(tmp_path, family):
    """transformers stacks experts in memory, and saves them as the family's releases have them."""
    saved = save_old_and_new(tmp_path, family)
    with on_cpu(saved.old) as llm:
        before = llm.logits(IDS)
        llm.update_weights(saved.model.requires_grad_().named_parameters())
        assert not np.allclose(llm.logits(IDS), before, atol=0.1)
        assert_same_logits(llm, on_cpu(saved.new))
        llm.update_weights(read_tensors(saved.old))
        np.testing.assert_array_equal(llm.logits(IDS), before)


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.bfloat16,
        torch.Tensor.double,
        lambda tensor: tensor.bfloat16().transpose(0, -1).contiguous().transpose(0, -1),
        lambda tensor: torch.stack([tensor + 1, tensor])[1],
        lambda tensor: tensor.numpy().astype(ml_dtypes.bfloat16),
        lambda tensor: np.asfortranarray(tensor.numpy()),
    ],
    ids=["bf16", "f64", "transposed", "offset", "numpy bf16", "numpy by columns"],
)
@pytest.mark.parametrize("weights", ["q8_0", "bf16"])
def test_tensors_may_have_any_float_type_and_strides(moe, convert, weights):
    with on_cpu(moe.old, weights=weights) as llm:
        llm.update_weights([(name, convert(tensor)) for name, tensor in moe.model.state_dict().items()])
        assert_same_logits(llm, on_cpu(moe.new, weights=weights))


def test_the_model_keeps_none_of_the_caller_s_memory(moe):
    tensors = read_tensors(moe.new)
    with on_cpu(moe.old, weights="bf16") as llm:
        llm.update_weights(tensors)
        for tensor in tensors.values():
            tensor.zero_()
        assert_same_logits(llm, on_cpu(moe.new, weights="bf16"))


def test_the_base_class_s_names_serve_too(moe, llm):
    ignored = {"rotary_emb.inv_freq": None}
    llm.update_weights(moe.model.model.state_dict() | ignored | {HEAD: moe.model.lm_head.weight})
    assert_same_logits(llm, on_cpu(moe.new))


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_a_model_from_a_gguf_with_permuted_heads_takes_transformers_order(tmp_path, family):
    saved = save_old_and_new(tmp_path, family)
    with on_cpu(save_gguf(saved.old, saved.model)) as llm:
        llm.update_weights(saved.model.state_dict())
        assert_same_logits(llm, on_cpu(save_gguf(saved.new, saved.model)))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_multimodal_model_s_tensors_give_what_llama_cpp_s_converter_made_of_them(tmp_path, family):
    model, path = save_published(tmp_path, family), CONVERTED / f"{family}.gguf"
    with on_cpu(path, weights="bf16", random_weights=True) as llm, on_cpu(path, weights="bf16") as fresh:
        llm.update_weights(model.state_dict())
        # The converter's exp, of the decay rates, is PyTorch's.
        np.testing.assert_allclose(llm.logits(IDS), fresh.logits(IDS), rtol=0, atol=1e-5)


def test_a_tied_head_and_its_embedding_are_one_matrix(tmp_path):
    saved = save_old_and_new(tmp_path, "llama", tie_word_embeddings=True)
    tensors = saved.model.state_dict()
    without_embedding = {name: tensor for name, tensor in tensors.items() if name != EMBEDDING}
    for pairs in (tensors, without_embedding, tensors | {HEAD: tensors[HEAD].bfloat16()}):
        with on_cpu(saved.old) as llm:
            llm.update_weights(pairs)
            with pytest.raises(RequestError, match=f"{HEAD} differs from {EMBEDDING}"):
                llm.update_weights({EMBEDDING: -tensors[HEAD], HEAD: 2 * tensors[HEAD]})
            assert_same_logits(llm, on_cpu(saved.new))


def test_a_model_that_keeps_4_bit_types_refuses_matrices_by_name(tmp_path):
    saved = save_old_and_new(tmp_path, "qwen3")
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    path = save_gguf(saved.old, saved.model, types=lambda name: q4_0 if "attn_q" in name else F32)
    with on_cpu(path) as llm:
        with pytest.raises(RequestError, match=f"{EMBEDDING} cannot be .* keeps Q4_0.*weights='int8'"):
            llm.update_weights(saved.model.state_dict())
        assert_same_logits(llm, on_cpu(path))


class Elsewhere:
    def __dlpack_device__(self):
        return 2, 1

    def __dlpack__(self, **settings):
        raise AssertionError("it must not be exported")


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (
            (f"module.{QUERY}", np.ones((128, 64))),
            f"no tensor 'module.{QUERY}'; the nearest name is '{QUERY}'",
        ),
        ((QUERY.replace("0", "2"), np.ones((128, 64))), "no tensor 'model.layers.2"),
        ((f"{EXPERTS}.8.up_proj.weight", np.ones((160, 64))), "numbered 0 to 7"),
        ((f"{EXPERTS}.{{expert}}.up_proj.weight", np.ones((8, 160, 64))), "no tensor"),
        (("x" * 10**6, np.ones(1)), "no tensor 'xxx.{,40}$"),
        ((QUERY, np.ones((64, 128))), r"q_proj.weight has shape \[64, 128\], but the model's is \[128, 64\]"),
        ((f"{EXPERTS}.gate_up_proj", np.ones((8, 64, 320))), r"the model's is \[8, 320, 64\]"),
        ((NORM, np.ones(64, np.int8)), "norm.weight has type int8"),
        ((NORM, torch.ones(64).to(torch.float8_e4m3fn)), "norm.weight.*float8_e4m3fn"),
        ((NORM, torch.ones(64, device="meta")), "norm.weight cannot be read through DLPack"),
        ((NORM, Elsewhere()), "is on GPU 1 and the model is on the CPU"),
        ((NORM, [1.0] * 64), "not a list"),
        (NORM, "it was given the item 'model.norm.weight'"),
    ],
    ids=range(13),
)
def test_a_bad_item_in_a_list_changes_nothing(moe, llm, item, message):
    with pytest.raises(RequestError, match=message):
        llm.update_weights([*moe.model.state_dict().items(), item])
    assert_same_logits(llm, on_cpu(moe.old))


def test_after_an_iterator_fails_midway_nothing_runs_until_an_update_completes(moe, llm):
    def failing(count):
        yield from list(moe.model.named_parameters())[:count]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        llm.update_weights(failing(0))
    assert_same_logits(llm, on_cpu(moe.old))

    pairs = failing(3)
    with pytest.raises(KeyboardInterrupt):
        llm.update_weights(pairs)
    with pytest.raises(RequestError, match="used up"):
        llm.update_weights(pairs)
    with pytest.raises(RequestError, match=r"takes a mapping.*not a Qwen3MoeForCausalLM"):
        llm.update_weights(moe.model)
    for call in (llm.generate, llm.score, llm.trace):
        with pytest.raises(RequestError, match="stopped midway"):
            call(IDS)
    llm.free_cache()
    llm.update_weights(moe.model.named_parameters())
    assert_same_logits(llm, on_cpu(moe.new))


def test_no_cached_prefix_survives(moe, llm):
    prompt = IDS * 4
    llm.generate(prompt, max_tokens=1)
    assert session_of(llm).engine.counters().idle_pages == 2
    llm.update_weights(moe.model.state_dict())
    with on_cpu(moe.new) as fresh:
        assert llm.generate(prompt, max_tokens=4, seed=0) == fresh.generate(prompt, max_tokens=4, seed=0)


def test_earlier_calls_finish_on_the_old_weights_and_later_ones_wait_for_the_new(moe, llm):
    def tokens(model):
        return model.generate(IDS, max_tokens=30)[0].token_ids

    later = []
    waiter = threading.Thread(target=lambda: later.extend(tokens(llm)))

    def pairs():
        waiter.start()
        waiter.join(0.1)
        assert waiter.is_alive()
        yield from moe.model.named_parameters()

    stream = llm.stream(IDS, max_tokens=30)
    first = next(stream)
    llm.update_weights(pairs())
    waiter.join(30)
    with on_cpu(moe.old) as old, on_cpu(moe.new) as new:
        assert [token for delta in (first, *stream) for token in delta.token_ids] == tokens(old)
        assert later == tokens(new) != tokens(old)


def test_an_iterator_that_uses_the_model_gets_an_error_instead_of_waiting_for_ever(llm):
    with pytest.raises(RequestError, match="cannot use the model itself"):
        llm.update_weights((NORM, llm.logits(IDS)[0, :64]) for _ in range(1))
    llm.close()
    with pytest.raises(RequestError, match="closed"):
        llm.update_weights({NORM: np.ones(64)})
