"""What a model that is added at run time takes from the server, and what it may not ask for."""

import pytest

from gateway.config.load import load_config
from shared.errors import StartError


def added(flags, **entry):
    return load_config(["first", *flags.split()], added=[{"model": "second", **entry}]).models[1]


def test_it_takes_the_servers_settings_but_not_those_about_the_first_model():
    flags = "--engine vllm --served-model-name x --lora-modules l=p --chat-template {{messages}}"
    flags += " --max-model-len 99 --revision v1 --enforce-eager --hf-overrides.a=1 --idle-timeout 5"
    model = added(flags, max_model_len=50, gpu_memory_utilization=0.4)
    assert (model.names, model.adapters, model.chat.chat_template) == (["second"], [], None)
    assert (model.engine.engine, model.replicas.idle_timeout) == ("vllm", 5)
    expected = ["--enforce-eager", "--gpu-memory-utilization=0.4", "--max-model-len", "50"]
    assert model.engine_flags == expected
    assert added("--engine vllm --enforce-eager", engine="portable").engine_flags == []


@pytest.mark.parametrize(
    "entry",
    [
        {"trust_remote_code": True},
        {"trust-remote": True},
        {"engine": "os:system"},
        {"tool_parser_plugin": __file__},
        {"reasoning_parser_plugin": "x.py"},
        {"worker_cls": "a.B"},
        {"logits_processors": ["a:B"]},
        {"compilation_config": {"backend": "a.b"}},
        {"compilation_config.backend": "a.b"},
        {"kv_transfer_config": {"kv_connector_module_path": "a"}},
        {"seed": ["1", "-cc.backend=a.b"]},
        {"seed=1 --trust-remote-code": False, "hf_overrides": {"auto_map": {}}},
        {"ray_address": "auto"},
        {"enable_rl": True},
    ],
)
def test_it_cannot_have_code_run(entry):
    with pytest.raises(StartError, match="allowed at run time only as the server"):
        added("", **entry)


def test_a_mistyped_setting_gets_a_suggestion():
    with pytest.raises(StartError, match="Did you mean `idle-timeout`"):
        added("", idle_timout=5)


def test_it_may_repeat_what_the_server_was_started_with():
    flags = "--trust-remote-code --worker-cls a.B"
    assert (
        "--trust-remote-code" in added(flags, trust_remote_code=True, worker_cls="a.B").engine_flags
    )
    assert added("--engine my:Engine", engine="my:Engine", own_flag=1).engine_flags == [
        "--own-flag=1"
    ]
    with pytest.raises(StartError, match="worker-cls"):
        added(flags, worker_cls="a.C")
