"""The portable engine against transformers' own `generate`."""

from unittest import mock

import pytest
import torch
import transformers
from msgspec.structs import replace

from engine_worker.engines.portable.load import load as load_portable
from engine_worker.runtime.loop import EngineLoop, stage, stepper_of
from shared.errors import StartError
from shared.prompts import TokenPrompt
from shared.sampling import Sampling
from shared.settings import EngineSettings
from shared.wire import Run
from tests.support.smollm import MODEL

TEXT = (
    "The river left the hills at the old mill, where a long channel carried water to the wheel. "
    * 40
)
GREEDY = Sampling(temperature=0, max_tokens=16, ignore_eos=True)
TINY = {
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)


def load(model, *flags):
    return load_portable(EngineSettings(str(model), "portable", list(flags)))


def run_staggered(engine, prompts, sampling=GREEDY, gap=3):
    """Adds a prompt every `gap` steps. Returns the answers and the largest batch."""
    loop, answers, widest = EngineLoop(stepper_of(engine)), [[] for _ in prompts], 0
    for step in range(10_000):
        if step % gap == 0 and (job := step // gap) < len(prompts):
            loop.handle(
                stage(engine, Run(job, 1, engine.prepare(TokenPrompt(prompts[job]), sampling)))
            )
        elif loop.idle and step // gap >= len(prompts):
            return answers, widest
        outputs = loop.step()
        widest = max(widest, len(outputs))
        assert engine.memory().kv_usage <= 1
        for output in outputs:
            answers[output.job] += output.token_ids
    raise AssertionError("the engine makes no progress")


def generate(model, prompt, **options):
    ids = torch.tensor([prompt])
    with torch.inference_mode():
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=GREEDY.max_tokens,
            do_sample=False,
            eos_token_id=None,
            **options,
        )
    return output[0, len(prompt) :].tolist()


def prompts_of(tokenizer, lengths):
    ids = tokenizer.encode(TEXT)
    return [ids[start : start + length] for start, length in enumerate(lengths)]


def save_tiny(folder, tokenizer, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def test_greedy_ids_equal_generate_for_mixed_lengths_and_arrivals(smollm_reference, tokenizer):
    prompts = prompts_of(tokenizer, [5, 560, 1, 64, 130, 17])
    answers, widest = run_staggered(load(MODEL, "--dtype", "float32"), prompts)
    assert answers == [generate(smollm_reference, prompt) for prompt in prompts]
    assert widest >= 4


@pytest.mark.parametrize(
    "config",
    [
        transformers.MistralConfig(**TINY, sliding_window=6),
        transformers.Gemma3TextConfig(
            **TINY,
            head_dim=8,
            sliding_window=6,
            layer_types=["sliding_attention", "full_attention"],
        ),
        transformers.Qwen3Config(**TINY, head_dim=8),
        transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, initializer_range=0.3),
    ],
    ids=lambda config: config.model_type,
)
def test_other_architectures_in_small_chunks(tmp_path, tokenizer, config):
    model = save_tiny(tmp_path, tokenizer, config)
    prompts = prompts_of(tokenizer, [3, 40, 9])
    answers, _ = run_staggered(load(tmp_path, "--max-num-batched-tokens", "7"), prompts)
    assert answers == [generate(model, prompt) for prompt in prompts]


def test_a_full_cache_delays_answers_but_does_not_change_them(tmp_path, tokenizer):
    model = save_tiny(tmp_path, tokenizer, transformers.LlamaConfig(**TINY))
    engine = load(tmp_path, "--kv-cache-memory-bytes", str(50 * 256))  # 256 bytes a token
    assert engine.capabilities.max_model_len == 50
    prompts = prompts_of(tokenizer, [14, 12, 10, 30])
    assert run_staggered(engine, prompts, gap=1)[0] == [generate(model, p) for p in prompts]


def test_a_seeded_job_resumes_exactly(tmp_path, tokenizer):
    save_tiny(tmp_path, tokenizer, transformers.LlamaConfig(**TINY))
    engine = load(tmp_path)
    sampling = Sampling(max_tokens=12, seed=4, frequency_penalty=1, ignore_eos=True)
    [whole], _ = run_staggered(engine, [[5, 6, 7]], sampling)
    loop = EngineLoop(stepper_of(engine))
    loop.handle(
        stage(engine, Run(0, 2, engine.prepare(TokenPrompt([5, 6, 7]), sampling), whole[:5]))
    )
    assert [loop.step()[0].token_ids[0] for _ in range(7)] == whole[5:]
    assert loop.idle


@pytest.mark.parametrize(
    "config",
    [
        transformers.Lfm2Config(**TINY, layer_types=["conv", "full_attention"]),
        transformers.Gemma2Config(**TINY, head_dim=8),
        transformers.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=4),
    ],
    ids=lambda config: config.model_type,
)
def test_a_model_that_it_would_run_wrongly_is_refused(tmp_path, tokenizer, config):
    save_tiny(tmp_path, tokenizer, config)
    with pytest.raises(StartError):
        load(tmp_path)


@pytest.mark.parametrize("flags", [["--max-model-len", "1M"], ["--max-num-seqs", "0"]])
def test_impossible_limits_are_refused_by_name(tmp_path, tokenizer, flags):
    save_tiny(tmp_path, tokenizer, transformers.LlamaConfig(**TINY))
    with pytest.raises(StartError, match=flags[0]):
        load(tmp_path, *flags)


def answer_and_cached(engine, prompt, **options):
    loop, sampling = EngineLoop(stepper_of(engine)), replace(GREEDY, **options)
    loop.handle(stage(engine, Run(0, 1, engine.prepare(TokenPrompt(prompt), sampling))))
    outputs = []
    while not loop.idle:
        outputs += loop.step()
    return [token for output in outputs for token in output.token_ids], outputs[0].cached_tokens


@pytest.mark.parametrize("window", [None, 6])
def test_a_cached_prefix_is_not_computed_again_and_changes_no_answer(tmp_path, tokenizer, window):
    config = transformers.MistralConfig(**TINY, sliding_window=window)
    model, engine = save_tiny(tmp_path, tokenizer, config), load(tmp_path)
    [first] = prompts_of(tokenizer, [200])
    second = first + generate(model, first) + [7] * 20
    branch = first[:100] + [9] * 50
    for prompt, cached in [(first, 0), (second, 215), (branch, 100), (second, 235), (branch, 149)]:
        assert answer_and_cached(engine, prompt) == (generate(model, prompt), cached)


def test_prompts_that_arrive_together_compute_their_prefix_once(tmp_path, tokenizer):
    model = save_tiny(tmp_path, tokenizer, transformers.LlamaConfig(**TINY))
    engine = load(tmp_path, "--max-num-batched-tokens", "50")
    prompts = [[*prompts_of(tokenizer, [200])[0], last] for last in (5, 6, 7)]
    with mock.patch.object(engine._model, "forward", wraps=engine._model.forward) as forward:
        assert run_staggered(engine, prompts, gap=1)[0] == [generate(model, p) for p in prompts]
    assert sum(len(c.token_ids) for call in forward.call_args_list for c in call.args[0]) == 248


def test_a_prefix_is_not_taken_from_another_key_or_earlier_weights(tmp_path, tokenizer):
    save_tiny(tmp_path, tokenizer, transformers.LlamaConfig(**TINY))
    engine, [prompt] = load(tmp_path), prompts_of(tokenizer, [100])
    asked = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}, {"prompt_logprobs": 0}, {}]
    assert [answer_and_cached(engine, prompt, **options)[1] for options in asked] == [0] * 4 + [99]
    assert engine.reset_cache()
    assert answer_and_cached(engine, prompt)[1] == 0
    engine = load(tmp_path, "--no-enable-prefix-caching")
    assert [answer_and_cached(engine, prompt)[1] for _ in range(2)] == [0, 0]


def test_prefixes_give_way_to_running_sequences_oldest_first(tmp_path, tokenizer):
    save_tiny(tmp_path, tokenizer, transformers.LlamaConfig(**TINY))
    engine = load(tmp_path, "--kv-cache-memory-bytes", str(500 * 256))  # 256 bytes a token
    prompts = [[first] * 100 for first in range(4)]
    cached = [answer_and_cached(engine, prompts[n])[1] for n in (0, 1, 2, 3, 3, 0)]
    assert cached == [0, 0, 0, 0, 99, 0]
