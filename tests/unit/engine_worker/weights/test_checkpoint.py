"""How an update's tensors take the place of a checkpoint's, whatever their names."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine_worker.weights.checkpoint import Checkpoint, Source
from engine_worker.weights.copies import Copies
from tests.support.tiny_model import write_tiny_gemma, write_tiny_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def read_after(folder, *updates):
    checkpoint, copies = Checkpoint(Source(str(folder), None, False)), Copies(folder / "copies")
    copies.folder.mkdir()
    latest = ""
    for number, update in enumerate(updates):
        draft = copies.begin(latest)
        for name, tensor in update.items():
            draft.add(name, tensor.detach())
        copies.commit(draft, str(number), latest)
        latest = str(number)
    read = list(checkpoint.read(copies.path(latest)))
    assert len(dict(read)) == len(read)
    return checkpoint.tensors, dict(read)


def rewrite(folder, change):
    saved = change(load_file(file := folder / "model.safetensors"))
    save_file({name: tensor.clone() for name, tensor in saved.items()}, file)


def test_the_newest_tensor_wins_under_either_name(tmp_path):
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    model, layer = write_tiny_model(tmp_path, "qwen3_moe", **experts), "model.layers.0.mlp.experts"
    fused = {f"{layer}.down_proj": torch.ones_like(model.get_parameter(f"{layer}.down_proj"))}
    first, second = (f"{layer}.{expert}.down_proj.weight" for expert in (0, 1))
    _, read = read_after(tmp_path, {first: torch.zeros(64, 8)}, fused, {second: torch.zeros(64, 8)})
    saved = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(read, saved | {first: torch.ones(64, 8), second: torch.zeros(64, 8)})


@pytest.mark.parametrize(("shift", "is_tied"), [(0, True), (1, False)])
def test_a_head_that_is_saved_too_is_tied_only_if_it_is_equal(tmp_path, shift, is_tied):
    write_tiny_model(tmp_path, tie_word_embeddings=True)
    rewrite(tmp_path, lambda saved: saved | {HEAD: saved[EMBEDDING] + shift})
    tensors, read = read_after(tmp_path, {HEAD: torch.ones(320, 64)})
    assert (HEAD in read, HEAD in tensors.required) == (not is_tied, not is_tied)
    assert read[EMBEDDING if is_tied else HEAD].eq(1).all()


def test_a_checkpoint_may_lack_the_prefix_of_its_class(tmp_path):
    write_tiny_model(tmp_path)
    rewrite(tmp_path, lambda saved: {n.removeprefix("model."): t for n, t in saved.items()})
    tensors, read = read_after(tmp_path, {"model.norm.weight": torch.zeros(64)})
    assert (tensors.takes_parts, read["norm.weight"].any()) == (True, False)


def test_a_model_that_sees_takes_parts_under_the_names_of_its_class(tmp_path):
    model, _ = write_tiny_gemma(tmp_path)
    zeros = {name: torch.zeros_like(tensor) for name, tensor in model.named_parameters()}
    tensors, read = read_after(tmp_path, zeros)
    assert tensors.takes_parts
    assert read.keys() == load_file(tmp_path / "model.safetensors").keys()
    assert not any(tensor.any() for tensor in read.values())


def test_without_safetensors_only_a_whole_model_is_taken(tmp_path):
    model = write_tiny_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    tensors, read = read_after(tmp_path, whole := dict(model.named_parameters()))
    assert (tensors.takes_parts, tensors.missing_from(whole), read.keys()) == (
        False,
        set(),
        whole.keys(),
    )
