import pytest

from cudarun.checkpoint.hub_names import HubName, choose_gguf, parse_hub_name
from cudarun.errors import CheckpointError

FILES = [
    "README.md",
    "m-BF16.gguf",
    "m.f16.gguf",
    "mmproj-F16.gguf",
    "mtp-m-BF16.gguf",
    "m-Q6_K.gguf",
    "m-Q6_K_L.gguf",
    "m-IQ4_XS-imat.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "small-Q4_0.gguf",
    "large-Q4_0.gguf",
]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("o/r", HubName("o/r", None)),
        ("https://huggingface.co/o/r/", HubName("o/r", None)),
        ("hf.co/o/r:UD-Q4_K_XL", HubName("o/r", None, quantization="UD-Q4_K_XL")),
        ("o/r/sub/m.gguf", HubName("o/r", None, "sub/m.gguf")),
        ("o/r/blob/main/m.gguf", HubName("o/r", "main", "m.gguf")),
        (
            "https://huggingface.co/o/r/resolve/v1/a%20b/m.gguf?download=true",
            HubName("o/r", "v1", "a b/m.gguf"),
        ),
        ("https://huggingface.co/o/r/blob/refs%2Fpr%2F3/m.gguf", HubName("o/r", "refs/pr/3", "m.gguf")),
        ("https://huggingface.co/o/r/tree/refs/pr/3", HubName("o/r", "refs/pr/3")),
        ("https://huggingface.co/o/r/blob/main/model.safetensors", HubName("o/r", "main")),
        ("https://huggingface.co/o/r/tree/main/subfolder", None),
        ("https://huggingface.co/o/r/blob/main/%2E%2E/m.gguf", None),
        ("https://huggingface.co/o/r/blob/main/%2Fm.gguf", None),
        ("https://example.com/o/r", None),
        ("folder/m.gguf", None),
        ("o/r/../m.gguf", None),
    ],
)
def test_ids_and_pasted_links_name_a_repository_a_revision_and_a_file(name, expected):
    assert parse_hub_name(name, None) == expected


def test_a_link_must_agree_with_the_revision():
    assert parse_hub_name("o/r/tree/v1", "v1") == parse_hub_name("o/r", "v1") == HubName("o/r", "v1")
    with pytest.raises(CheckpointError, match="names the revision 'v1', but revision is 'v2'"):
        parse_hub_name("o/r/tree/v1", "v2")


@pytest.mark.parametrize(
    ("quantization", "file"),
    [
        ("F16", "m.f16.gguf"),
        ("Q6_K", "m-Q6_K.gguf"),
        ("m-Q6_K.gguf", "m-Q6_K.gguf"),
        ("iq4_xs", "m-IQ4_XS-imat.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_quantisation_picks_its_own_file(quantization, file):
    assert choose_gguf("o/r", quantization, FILES) == file


@pytest.mark.parametrize(
    ("quantization", "files", "cause"),
    [
        ("Q4_0", FILES, "several Q4_0 files.*: large-Q4_0.gguf, small-Q4_0.gguf$"),
        ("Q4_XS", FILES, "no Q4_XS file"),
        ("Q8_0", ["model.safetensors"], "no GGUF files.*leave out ':Q8_0'"),
    ],
)
def test_a_quantisation_that_means_no_single_file_is_refused(quantization, files, cause):
    with pytest.raises(CheckpointError, match=cause):
        choose_gguf("o/r", quantization, files)
