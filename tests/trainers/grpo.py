"""TRL's `GRPOTrainer` against a server: `grpo.py URL MODEL OUTPUT STEPS [lora]`.

After each step it prints a line, and waits for one. At the end the server has the weights that are
saved in OUTPUT. Only NCCL is stood in for, and with it the packing and the check that need CUDA.
"""

import functools
import json
import sys

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation
from trl.generation.vllm_client import VLLMClient

from tests.support.gloo_for_nccl import gloo_for_nccl
from tests.support.trainer import free_port

url, model, output, steps, *is_lora = sys.argv[1:]

check = VLLMClient._check_weight_transfer
VLLMClient._check_weight_transfer = lambda client, device: check(client, "cuda")
vllm_generation.NCCLTrainerInitInfo = functools.partial(
    vllm_generation.NCCLTrainerInitInfo, packed=False
)


class Report(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if (gap := logs.get("sampling/sampling_logp_difference/max")) is not None:
            print("\nSTEP", json.dumps({"gap": gap}), flush=True)
            sys.stdin.readline()


def spaces(completions, **_):
    return [float(text.count(" ")) for text in completions]


config = GRPOConfig(
    output,
    max_steps=int(steps),
    learning_rate=0.01,
    lr_scheduler_type="constant",
    per_device_train_batch_size=8,
    num_generations=4,
    max_completion_length=48,
    temperature=0.8,
    use_vllm=True,
    vllm_mode="server",
    vllm_server_base_url=url,
    vllm_group_port=free_port(),
    use_cpu=True,
    bf16=False,
    model_init_kwargs={"dtype": "float32"},
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
with gloo_for_nccl():
    trainer = GRPOTrainer(
        model,
        spaces,
        config,
        Dataset.from_dict({"prompt": [f"The mill wheel turns {n} times" for n in range(16)]}),
        callbacks=[Report()],
        peft_config=LoraConfig(r=8, target_modules=["q_proj", "up_proj"]) if is_lora else None,
    )
    trainer.train()
    trainer.vllm_generation.sync_weights()
    (trainer.model.merge_and_unload() if is_lora else trainer.model).save_pretrained(output)
