"""Models so small that the cost of serving shows: a real tokenizer on one random layer."""

from pathlib import Path
from typing import Any

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER_TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


def write_one_layer_model(folder: Path, embeds: bool = False) -> None:
    # Imported here, so that the load generator alone starts quickly and stays small.
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer
    from transformers.utils import logging

    logging.disable_progress_bar()
    tokenizer: Any = AutoTokenizer.from_pretrained(EMBEDDER_TOKENIZER if embeds else TOKENIZER)
    torch.manual_seed(0)
    if embeds:
        model = AutoModel.from_config(
            AutoConfig.for_model("bert", vocab_size=len(tokenizer), **SIZES)
        )
    else:
        config = AutoConfig.for_model(
            "llama",
            vocab_size=len(tokenizer),
            num_key_value_heads=1,
            max_position_embeddings=65_536,
            tie_word_embeddings=False,
            eos_token_id=tokenizer.eos_token_id,
            **SIZES,
        )
        model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
