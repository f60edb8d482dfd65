"""Models whose weights an engine fuses or repacks take updates too."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from bench.trainer import TransferTrainer
from tests.support.rollouts import TOLERANCE, complete, from_disk, rl_flags, serves
from tests.support.tiny_model import write_tiny_model

KINDS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "falcon_h1": {
        **{"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16},
        **{"mamba_chunk_size": 16, "mamba_d_ssm": 128},
    },
}
LATENT_ATTENTION = {
    **{"kv_lora_rank": 512, "q_lora_rank": 64, "qk_rope_head_dim": 64, "head_dim": 64},
    **{"qk_nope_head_dim": 128, "v_head_dim": 128, "first_k_dense_replace": 2},
}
SHORT = {"prompt": "A mill", "max_tokens": 4}


@torch.no_grad()
def disturb(tensors):
    for tensor in tensors:
        tensor += 0.1 * torch.randn_like(tensor)


def quantize(folder):
    """To 8-bit weights and activations, as compressed-tensors saves them."""
    tensors = load_file(file := folder / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        tensors[f"{name}_scale"] = scale = tensors[name].abs().amax(1, keepdim=True) / 127
        tensors[name] = (tensors[name] / scale).round().to(torch.int8)
    save_file(tensors, file)
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel"},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    config = json.loads((file := folder / "config.json").read_text())
    config["quantization_config"] = {
        **{"quant_method": "compressed-tensors", "format": "int-quantized", "ignore": ["lm_head"]},
        **{"quantization_status": "compressed", "config_groups": {"all": group}},
    }
    file.write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("engine", "kind", "flags"),
    [
        ("portable", "qwen3_moe", []),
        ("vllm", "qwen3_moe", ["--tensor-parallel-size", "2"]),
        ("vllm", "falcon_h1", []),
    ],
    indirect=["engine"],
)
def test_updates_under_either_name_and_in_part(launch, on_locked_vllm, tmp_path, kind, flags):
    model = write_tiny_model(tmp_path / "base", kind, **KINDS[kind])
    server = launch(tmp_path / "base", *rl_flags(1), *flags, **on_locked_vllm).wait_until_ready()
    assert serves(server, model, **SHORT)
    trainer = TransferTrainer(server.http).join()

    part = {name: tensor for name, tensor in model.named_parameters() if "up_proj" in name}
    disturb(part.values())
    assert not serves(server, model, **SHORT)
    trainer.update(part)
    assert serves(server, model, **SHORT)

    disturb(model.parameters())
    model.save_pretrained(tmp_path / "step")
    from_disk(server, tmp_path / "step").raise_for_status()
    assert serves(server, model, **SHORT)


@pytest.mark.parametrize("kind", ["latent attention", "int8"])
def test_an_update_equals_a_start_from_its_checkpoint(launch, vllm_v2, tmp_path, kind):
    """On these kernels, not even a fresh start agrees with transformers."""
    base, step = tmp_path / "base", tmp_path / "step"
    if kind == "int8":
        model = write_tiny_model(base)
    else:
        model = write_tiny_model(base, "deepseek_v3", **LATENT_ATTENTION)
    disturb(model.parameters())
    model.save_pretrained(shutil.copytree(base, step))
    for folder in (base, step) if kind == "int8" else ():
        quantize(folder)
    updated, fresh = (launch(f, *rl_flags(1), engine="vllm", vllm=vllm_v2) for f in (base, step))

    def logprobs(server):
        [choice] = complete(server.wait_until_ready(), temperature=0, **SHORT)
        return choice["logprobs"]["token_logprobs"]

    wanted = pytest.approx(logprobs(fresh), abs=TOLERANCE)
    assert logprobs(updated) != wanted
    from_disk(updated, step).raise_for_status()
    assert logprobs(updated) == wanted


def test_a_model_that_this_vllm_reloads_wrongly_does_not_start(launch, cpu_vllm, tmp_path):
    write_tiny_model(tmp_path)
    quantize(tmp_path)
    assert "logprobs were off" in launch(tmp_path, *rl_flags(1), engine="vllm").fatal_error()
