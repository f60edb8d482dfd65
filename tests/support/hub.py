"""A program that downloads the models that the tests serve, if they are missing.

The tests then run offline. Engines start sooner, and no model changes its revision under a test.
"""

from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilgpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
)
WEIGHTS = "model.safetensors"

for model in MODELS:
    if not isinstance(try_to_load_from_cache(model, WEIGHTS), str):
        names = [
            n for n in list_repo_files(model) if n.endswith((".json", ".txt", ".jinja", ".md"))
        ]
        for name in (*names, WEIGHTS):  # the weights come last, so that they stand for all
            hf_hub_download(model, name)
