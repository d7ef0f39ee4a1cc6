"""Folders that other classes and libraries than a plain causal model have written."""

import pytest

from cudarun.checkpoint import open_checkpoint
from cudarun.errors import CheckpointError
from tests.checkpoint.helpers import assert_matches, edit_tensors, read_tensors
from tests.tiny import save_tiny


def test_a_base_model_with_a_tied_head_loads(tmp_path):
    model = save_tiny(tmp_path / "whole", "qwen3", tie_word_embeddings=True)
    model.model.save_pretrained(tmp_path / "base")
    assert "embed_tokens.weight" in read_tensors(tmp_path / "base")
    assert_matches(tmp_path / "base", model)


def test_names_without_their_prefix_load_beside_a_head_and_are_refused_without_one(tmp_path, llama):
    tensors = read_tensors(tmp_path)
    edit_tensors(
        tmp_path, dict.fromkeys(tensors) | {key.removeprefix("model."): tensors[key] for key in tensors}
    )
    assert_matches(tmp_path, llama)
    edit_tensors(tmp_path, {"lm_head.weight": None})
    with pytest.raises(CheckpointError, match=r"lacks the tensor lm_head\.weight"):
        open_checkpoint(tmp_path)


def test_an_adapter_beside_the_weights_gets_a_notice(tmp_path, llama):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="the adapter is not applied.*pass it as adapter="):
        assert_matches(tmp_path, llama)


def test_an_adapter_alone_is_refused_as_one(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(CheckpointError, match="is an adapter, not a whole model; load its base model"):
        open_checkpoint(tmp_path)
