"""A random two-layer model with a vocabulary of bytes, for tests in which the text does not matter.

Its weights are large, so that every token of the context changes the answer, with no near ties.
"""

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

END = 256  # each id below it is that byte
VOCABULARY = 320
CONTEXT = 2048
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.2,
    "eos_token_id": END,
}
_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(**options):
    vocabulary = {letter: byte for byte, letter in bytes_to_unicode().items()}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_end|>", "<|im_start|>"])
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=_TEMPLATE, **options
    )


def write_tiny_model(folder, kind="qwen3", **settings):
    """Gives the model as transformers runs it."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def write_tiny_gemma(folder):
    """It also sees, and an image takes four tokens. Gives the model and its processor."""
    markers = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<i>"}
    tokenizer = byte_tokenizer(extra_special_tokens=markers)
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks for Gemma's
    images = transformers.Gemma3ImageProcessor(size={"height": 28, "width": 28})
    parts = "{% for part in message.content %}{{ part.text or boi_token }}{% endfor %}"
    tokenizer.chat_template = template = _TEMPLATE.replace("{{ message.content }}", parts)
    processor = transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=4)
    eyes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SIZES | {"query_pre_attn_scalar": 32},
        vision_config=eyes | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
        **{
            f"{name}_index": tokenizer.convert_tokens_to_ids(text) for name, text in markers.items()
        },
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    for weight in model.parameters():  # the images' projection would start at 0
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    saved = load_file(weights := folder / "model.safetensors")  # vLLM knows the published names
    save_file({k.replace("tower.", "tower.vision_model."): v for k, v in saved.items()}, weights)
    return model, processor


def greedy(model, prompt_ids, count):
    ids = model.generate(torch.tensor([prompt_ids]), max_new_tokens=count, do_sample=False)
    return ids[0, len(prompt_ids) :].tolist()
