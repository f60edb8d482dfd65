"""The config file means what it says, or the server does not start."""

import pytest

from gateway.config.load import load_config
from shared.errors import StartError

KEY = "keys:\n- name: a\n  key: Xy9\n"


@pytest.fixture
def serve(tmp_path):
    def parse(text, kind="yaml"):
        (path := tmp_path / f"a.{kind}").write_text(text)
        return load_config(["--config", str(path)])

    return parse


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *[(f"api-key: {blank}", "`api-key` is empty") for blank in ("", "#Xy9", "~", "[]", "\n- ")],
        *[(f"api-key: {name}", "names a variable") for name in ("${KEY}", "$MY_KEY")],
        ("keys: [{name: a, key: os.environ/KEY}]", "names a variable"),
        ("admin_key:", "`admin-key` is empty"),
        *[(f"keys: {blank}", "`keys` is empty") for blank in ("", "[]", "{}")],
        *[(f"{KEY}  {name}:", rf"keys\[0\].{name}` is empty") for name in ("models", "weight")],
        (f"{KEY}  tokens-per-minute: #100", "tokens-per-minute` is empty"),
        ("ssl-certfile:\nssl-keyfile:", "`ssl-certfile` is empty"),
        (KEY + KEY, r"`keys` is set on line 1, and again \(at line 4\)"),
        (f"{KEY}  name: b\n  key: Xy9", r"`name` is set on line 2, and again \(at line 4\)"),
        ("api-key: Xy9\napi_key: b", "`api-key` is set on line 1"),
        ("config: other.yaml", "cannot name another file"),
        ("allowed-origins: [a, --port=1]", "lists a flag"),
    ],
)
def test_a_mistake_in_yaml_stops_the_start(serve, text, cause):
    with pytest.raises(StartError, match=cause) as raised:
        serve(text)
    assert "Xy9" not in str(raised.value)


@pytest.mark.parametrize("text", ["api-key = []", "keys = []", 'api-key = "a"\napi_key = "b"'])
def test_so_does_one_in_toml(serve, text):
    with pytest.raises(StartError, match=r"is empty|set twice"):
        serve(text, "toml")


@pytest.mark.parametrize("name", ["HEADRACE_API_KEY", "VLLM_API_KEY", "HEADRACE_ADMIN_KEY"])
def test_so_does_an_empty_variable(name, monkeypatch):
    monkeypatch.setenv(name, "")
    with pytest.raises(StartError, match=f"{name} is set, but empty"):
        load_config([])


@pytest.mark.parametrize("text", ["01234567", "3.10", "1_000", "0x1F", "12:30", "no", "2026-01-01"])
def test_names_and_keys_are_as_typed(serve, text):
    settings = serve(f"model: {text}\nserved-model-name: {text}\napi-key: [{text}, -a]")
    [model] = settings.models
    assert (model.engine.model, model.names) == (text, [text])
    assert [key.key for key in settings.keys] == [text, "-a"]
    [key] = serve(f"model: {text}\nkeys:\n- {{name: {text}, key: {text}, models: {text}}}").keys
    assert (key.name, key.key, key.models) == (text, text, [text])


def test_other_values_keep_their_types(serve):
    lines = ["port: 8_000", "disable-page: yes", "enforce-eager: no", "hf-overrides: {a: 1, b: on}"]
    settings = serve("\n".join([*lines, f"{KEY}  admin: yes\n  weight: 2.5"]))
    assert (settings.network.port, settings.general.disable_page) == (8000, True)
    assert (settings.keys[0].admin, settings.keys[0].weight) == (True, 2.5)
    flags = ["--no-enforce-eager", '--hf-overrides={"a": 1, "b": true}']
    assert settings.models[0].engine_flags == flags
    assert serve("served-model-name = 3.10", "toml").models[0].names == ["3.10"]


def test_an_empty_list_is_none_and_not_the_default(serve):
    settings = serve("admin-networks = []\ndisable-access-log-for-endpoints = []", "toml")
    assert (
        settings.access.admin_networks == settings.telemetry.disable_access_log_for_endpoints == []
    )
    assert serve("admin-networks:").access.admin_networks == []
    top = "allowed-media-domains: a.test\nprofiles: [{stop: x}]\n"
    [model] = serve(top + "models: [{model: m, allowed-media-domains: [], profiles: []}]").models
    assert (model.chat.allowed_media_domains, model.profiles.all) == ([], [])


@pytest.mark.parametrize("number", ["1_000", "0x1F", "+7"])
def test_a_key_that_toml_would_respell_needs_quotes(serve, number):
    for text in (f"api-key = {number}", f'[[keys]]\nname = "a"\nkey = {number}'):
        with pytest.raises(StartError, match="key` is text, and needs quotes"):
            serve(text, "toml")
    assert serve("api-key = 1000\nport = 8_000", "toml").keys[0].key == "1000"
