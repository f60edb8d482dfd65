"""A model that sees, and one with recurrent layers."""

import io

import PIL.Image
import pytest

from tests.support.asking import ask_whole
from tests.support.pictures import data_url, png, showing
from tests.support.seamed_engines import SEAMED, SEAMED_VLLM
from tests.support.stateful import STATEFUL
from tests.support.tiny_model import greedy, write_tiny_gemma, write_tiny_model


@pytest.fixture
def start(launch, vllm_v2):
    def start(model, *flags):
        flags = ["--dtype", "float32", "--max-num-seqs", "4", *flags]
        server = launch(model, *flags, engine=SEAMED_VLLM, vllm=vllm_v2).wait_until_ready()
        assert "V2 model runner" in server.log
        return server

    return start


def test_an_answer_about_an_image_equals_transformers_and_is_resumed(start, tmp_path):
    model, processor = write_tiny_gemma(tmp_path)
    server, answers = start(tmp_path), []
    for picture, seams in ((png("red"), {}), (png("blue"), SEAMED)):
        options = {"max_tokens": 6, "repetition_penalty": 50, "return_token_ids": True, **seams}
        answers.append(ask_whole(server, **showing(data_url(picture), question="Hm?"), **options))
        text = "<|im_start|>user\n<start_of_image>Hm?<|im_end|>\n<|im_start|>assistant\n"
        inputs = processor(PIL.Image.open(io.BytesIO(picture)), text, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=6, do_sample=False, repetition_penalty=50.0)
        assert answers[-1].only.token_ids == ids[0, -6:].tolist()
    assert answers[0] != answers[1]


def test_a_hybrid_model_equals_transformers_and_is_resumed(start, tmp_path):
    mamba = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
    model = write_tiny_model(tmp_path, "falcon_h1", mamba_d_ssm=128, **mamba)
    server = start(tmp_path)
    answer = ask_whole(server, prompt="A mill", max_tokens=8, return_token_ids=True)
    assert answer.only.token_ids == greedy(model, list(b"A mill"), 8)
    for state in ("none", "seed"):
        options = {**STATEFUL[state], "max_tokens": 8, "return_token_ids": True}
        assert ask_whole(server, **options, **SEAMED) == ask_whole(server, **options)
