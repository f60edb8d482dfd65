"""The config file's `keys` and `models`, and the other places that keys come from."""

import os

import pytest

from gateway.config.keys import KEY_VARIABLES
from gateway.config.load import load_config
from shared.errors import StartError

SECRET = "sk-hush"
MODELS = """\
max-model-len = 512
replicas = 2

[[models]]
model = "one"

[[models]]
model = "two"
served_model_name = ["big", "large"]
replicas = 1
max-model-len = 1024
max-num-queued-tokens = "2k"
gpus = [0, 1]
"""


@pytest.fixture
def serve(tmp_path):
    def parse(text, *words, name="a.toml"):
        (tmp_path / name).write_text(text)
        return load_config(["--config", str(tmp_path / name), *words])

    return parse


def test_a_model_overrides_the_top_of_the_file_and_the_command_line_both(serve):
    one, two = serve(MODELS).models
    assert (one.names, one.replicas.replicas, one.engine_flags[1]) == (["one"], 2, "512")
    assert (two.names, two.replicas.replicas) == (["big", "large"], 1)
    assert (two.engine_flags, two.replicas.gpus) == (["--max-model-len", "1024"], ["0", "1"])
    assert (one.queue.max_num_queued_tokens, two.queue.max_num_queued_tokens) == (10_000_000, 2000)
    assert [model.replicas.replicas for model in serve(MODELS, "--replicas", "3").models] == [3, 3]


def test_keys_add_up_and_loading_again_finds_the_same(serve, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", f"{SECRET}\n")
    monkeypatch.setenv("HEADRACE_ADMIN_KEY", "root")
    text = '[[keys]]\nname = "team"\nkey-env = "TEAM_KEY"\nclass = "bulk"\nweight = 2\nmodels = "m"'
    settings = serve(text, "--model", "m", "--api-key", "a", "b")
    assert [(key.name, key.key, key.admin) for key in settings.keys] == [
        *(("key-1", "a", False), ("key-2", "b", False)),
        *(("admin-1", "root", True), ("team", SECRET, False)),
    ]
    assert serve(text, "--model", "m", "--api-key", "a", "b").keys == settings.keys
    assert (
        {"TEAM_KEY", "HEADRACE_ADMIN_KEY"}
        <= settings.secret_variables
        <= {*os.environ, *KEY_VARIABLES}
    )
    assert SECRET not in repr(serve("", "--api-key", SECRET))
    assert SECRET not in repr(settings)


@pytest.mark.parametrize("variable", ["HEADRACE_API_KEY", "VLLM_API_KEY"])
def test_a_key_in_the_environment_gives_way_to_the_flag(serve, monkeypatch, variable):
    for words, expected in (([], SECRET), (["--api-key", "flag"], "flag")):
        monkeypatch.setenv(variable, SECRET)
        assert [key.key for key in serve("", *words).keys] == [expected]


KEY = f'[[keys]]\nname = "a"\nkey = "{SECRET}"\n'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (KEY + "wieght = 2", r"wieght.*keys\[0\]"),
        (KEY + "weight = 0", r"keys\[0\].weight"),
        (KEY + 'class = "fast"', r"keys\[0\].class"),
        (KEY + "requests-per-minute = -1", r"keys\[0\].requests_per_minute"),
        (KEY + 'models = ["nowhere"]', r"keys\[0\].*nowhere"),
        (KEY + 'key-env = "PATH"', r"keys\[0\].*both"),
        (KEY + KEY.replace('"a"', '"b"'), r"keys\[1\].*same key as 'a'"),
        (KEY + KEY.replace(SECRET, "other"), r"keys\[1\].*name 'a'"),
        (KEY.replace(SECRET, f"Bearer {SECRET}"), r"keys\[0\].*no spaces"),
        (KEY.replace("key =", "key-env ="), r"keys\[0\].*not set"),
        ('[[keys]]\nname = "a"', r"keys\[0\].*needs a key"),
        (f'keys = ["{SECRET}"]', r"\[\[keys\]\]"),
        ('api-key = ""', "`api-key` is empty"),
        (MODELS + "port = 1", r"models\[1\].port.*whole server"),
        (MODELS + f'api-key = "{SECRET}"', r"models\[1\].api-key"),
        (MODELS + 'stall-timeout = "soon"', r"models\[1\].*stall-timeout"),
        (MODELS + "[[models]]\nreplicas = 1", r"models\[2\].model` is missing"),
        (MODELS + '[[models]]\nmodel = "big"', "two of `models` are named 'big'"),
        (MODELS + "[[models.profiles]]\nmach = 1", r"mach.*models\[1\].profiles\[0\]"),
        ('model = "m"\n' + MODELS, "'m' is named as the model"),
        ('[models]\nmodel = "m"', r"\[\[models\]\]"),
    ],
)
def test_a_mistake_is_reported_with_its_place_and_without_a_secret(serve, text, cause):
    with pytest.raises(StartError, match=cause) as raised:
        serve(text)
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize("line", [f"api-key: {SECRET}: x", f"api-key: *{SECRET}", f'a: "{SECRET}'])
def test_broken_yaml_is_not_quoted(serve, line):
    with pytest.raises(StartError, match="at line 2") as raised:
        serve(f"port: 1\n{line}", name="a.yaml")
    assert SECRET not in str(raised.value)
