"""A real one-layer model whose weights make it say a fixed script, whatever the prompt.

Each piece of the script is a token of its own, and each token's embedding points at the next.
"""

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tests.support.smollm import END, MODEL

WIDTH = 64
SCRIPT = [
    *("<think>", "Snow, ", "perhaps?", "</think>", "Let me look."),
    *("<tool_call>", '\n{"name": "get_wea', 'ther", "arguments": {"city": "To', 'kyo }"}}\n'),
    *("</tool_call>", '\n<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool', "_call>"),
]
CALLS = [("get_weather", {"city": "Tokyo }"}), ("get_time", {})]


def write_scripted_model(folder, pieces, unsaid=(), sticks_at=None):
    """The piece that it `sticks_at` is repeated for ever."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.add_tokens([*pieces, *unsaid])
    script = tokenizer.convert_tokens_to_ids(pieces)
    config = LlamaConfig(
        vocab_size=len(tokenizer) + 40,  # padded, as Qwen's table is
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=1,
        tie_word_embeddings=False,
        eos_token_id=END,
    )
    model = LlamaForCausalLM(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(1 if "norm" in name else 0)
        embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
        embeddings[:, 0] = 1  # after any other token, the script starts
        for place, token in enumerate(script, 1):
            embeddings[token] = torch.eye(WIDTH)[place]
        for place, token in enumerate([*script, END]):
            head[token, place] = 4
        if sticks_at:
            head[script[pieces.index(sticks_at)], pieces.index(sticks_at) + 1] = 8
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return config.vocab_size
