import pytest

from suresave.formats import weight_files

SHARD, OTHER_VARIANT = "model-00001-of-00002.safetensors", "model.fp16.safetensors"


@pytest.mark.parametrize(
    ("new", "old", "preferred"),
    [
        (SHARD, "model.safetensors", True),
        (SHARD, OTHER_VARIANT, False),
        ("pytorch_model.bin", "model.safetensors.index.json", True),
        ("pytorch_model.fp16.bin", OTHER_VARIANT, True),
        ("adapter_model.bin", "adapter_model.safetensors", True),
        ("model.safetensors", "pytorch_model.bin", False),
        (f"diffusion_pytorch_{SHARD}", "diffusion_pytorch_model.safetensors", False),
    ],
)
def test_an_old_file_that_a_load_prefers_is_known_and_never_deleted(new, old, preferred):
    assert weight_files.shadowing([new], [old, "notes.bin"]) == [old] * preferred
    assert weight_files.superseded([new], [old, "notes.bin"]) == []
