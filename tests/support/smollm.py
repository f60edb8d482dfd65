"""Facts about the model that the tests serve."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 8192
VOCABULARY = 49152
END = 2
KIWI = 47603  # " kiwi"
BYTE_F0 = 187  # the first byte of a four-byte character
SLOTS = 4


def force(token):
    """Options that make every sampled token this one, so that answers are exact."""
    return {"logit_bias": {str(token): 100}}
