import pytest
import safetensors.torch
import torch

from suresave.repair.salvaging import salvage
from tests.repair.samples import (
    by_suresave,
    keys,
    leaves,
    needs_records_in_order,
    record_ranges,
    salvaged,
    same,
    saved,
    saved_legacy,
    tensor_keys,
    training_state,
    without,
    write,
)


@pytest.mark.parametrize("save_older", [saved, saved_legacy, by_suresave])
@needs_records_in_order
def test_fill_from_takes_only_the_lost_tensors_from_the_older_file(tmp_path, save_older):
    new, old = training_state(1), training_state(0)
    data = saved(new)
    result, loaded = salvaged(tmp_path, data[: record_ranges(data)["data/2"][1]], save_older(old))
    assert (keys(result.recovered), result.lost) == (tensor_keys(new)[:2], [])
    assert keys(result.filled) == tensor_keys(new)[2:]
    expected = leaves(new) | {key: leaves(old)[key] for key in keys(result.filled)}
    assert all(same(value, expected[key]) for key, value in leaves(loaded).items())


def test_fill_from_passes_over_what_is_absent_damaged_or_of_another_shape(tmp_path):
    new = {name: torch.randn(4) for name in "abcd"}
    old = {"a": torch.randn(4), "b": torch.randn(5), "c": torch.randn(4)}
    result, loaded = salvaged(tmp_path, without(saved(new), 0, 1, 2, 3), without(saved(old), 0))
    assert (keys(result.filled), keys(result.lost)) == (["c"], ["a", "b", "d"])
    assert same(loaded["c"], old["c"])
    assert [warning[-2] for warning in result.warnings] == ["a", "b", "d"]


def test_a_safetensors_file_is_filled_from_row_major_tensors_of_a_torch_file(tmp_path):
    flat = torch.randn(10)
    old = {"a": flat[3:7].view(2, 2), "b": torch.randn(2, 2).T}
    data = safetensors.torch.save({name: torch.randn(2, 2) for name in old})
    output = str(tmp_path / "out.safetensors")
    result = salvage(
        write(tmp_path / "in", data[:-20]), output, write(tmp_path / "old", saved(old))
    )
    assert (keys(result.filled), keys(result.lost)) == (["a"], ["b"])
    assert same(safetensors.torch.load_file(output)["a"], old["a"])
