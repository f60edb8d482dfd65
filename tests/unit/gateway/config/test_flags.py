from pathlib import Path

import pytest

from gateway.config.load import load_config
from gateway.config.schema import DEFAULT_MODEL
from gateway.config.values import state_dir
from shared.errors import StartError

TOML = """\
model = "base"
port = 9000
served-model-name = ["a", "b"]
max_model_len = 4096
enforce-eager = true
enable-prefix-caching = false
enable-log-requests = false
hf-overrides = { rope_theta = 5 }
allowed-origins = ["https://Chat.example/"]
"""
YAML = """\
model: base
port: 9000
served-model-name: [a, b]
max_model_len: 4096
enforce-eager: true
enable-prefix-caching: false
enable-log-requests: false
headless: false
hf-overrides:
  rope_theta: 5
allowed-origins: '["https://chat.example"]'
uvicorn-log-level: info
disable-log-stats: true
"""


def serve(*words):
    return load_config([*map(str, words)])


@pytest.mark.parametrize(
    ("line", "model", "flags"),
    [
        ("", DEFAULT_MODEL, ""),
        ("m --dtype half --port 1", "m", "--dtype half"),
        ("--port 1 m", "m", ""),
        ("--dtype half --max-num-seqs 4 m", "m", "--dtype half --max-num-seqs 4"),
        ("--tensor-parallel-size 2 --model m", "m", "--tensor-parallel-size 2"),
        ("--tensor-parallel-size 2", DEFAULT_MODEL, "--tensor-parallel-size 2"),
        ("my_model --download_dir=a_b", "my_model", "--download-dir=a_b"),
        ("m --hf-overrides.rope_theta 5 -tp 2", "m", "--hf-overrides.rope_theta 5 -tp 2"),
        ("m --disable-uvicorn-access-log --enable-prompt-tokens-details", "m", ""),
    ],
)
def test_the_model_and_the_engines_flags(line, model, flags):
    [config] = serve(*line.split()).models
    assert (config.engine.model, config.engine_flags) == (model, flags.split())


def test_times_sizes_and_networks_as_people_type_them():
    settings = serve(
        *("--stall-timeout", "2.5s", "--max-idempotency-bytes", "1.5G"),
        *("--admin-networks", "10.1.2.3/8, ::1", "192.168.0.7"),
    )
    assert (settings.models[0].replicas.stall_timeout, settings.memory.max_idempotency_bytes) == (
        2.5,
        3 * 2**29,
    )
    networks = list(map(str, settings.access.admin_networks))
    assert networks == ["10.0.0.0/8", "::1/128", "192.168.0.7/32"]


def test_addresses_and_paths_as_people_type_them():
    settings = serve(
        *("--root-path", "team/llm/", "--otlp-traces-endpoint", "collector:4318/"),
        *("--accept-workers", "*:8001", "--link-key", "~/front.key", "--log-format", "JSON"),
        *("--ssl-certfile", "a", "--ssl-ca-certs", "b", "--ssl-cert-reqs", "CERT_REQUIRED"),
    )
    assert (settings.network.root_path, settings.tls.ssl_cert_reqs) == ("/team/llm", 2)
    assert settings.telemetry.otlp_traces_endpoint == "http://collector:4318/v1/traces"
    assert (settings.link.accept_workers, settings.link.link_key.parent) == (
        "tcp://0.0.0.0:8001",
        Path.home(),
    )
    assert serve("--root-path", "/").network.root_path == ""
    with pytest.raises(StartError, match="--ssl-certfile: is empty"):
        serve("--ssl-certfile", "")


def test_the_state_folder_is_per_user(monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    assert str(state_dir(serve().general.state_dir)) == str(Path.home() / ".local/state/headrace")
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    assert str(state_dir(serve().general.state_dir)) == "/state/headrace"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--port 70000", "--port"),
        ("a --model b", "two models"),
        ("--middleware a.B", "--middleware is not supported.*proxy"),
        ("--ssl-keyfile a.pem", "--ssl-keyfile needs --ssl-certfile"),
        ("--ssl-certfile a.pem --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--ssl-cert-reqs 3", "none, optional, required"),
        ("--root-path https://example.com/llm", "plain path"),
        ("--root-path /a/../b", "plain path"),
        ("--otlp-traces-endpoint grpc://localhost:4317", "not gRPC"),
        ("--accept-workers 0.0.0.0:8001", "link-keys"),
        ("--accept-workers http://a:8001 --link-key k", "tcp://HOST:PORT"),
        ("--accept-workers a..b:8001 --link-key k", "tcp://HOST:PORT"),
        ("--accept-workers :8001 --link-key k --replicas 0 --api-kye x", "mean --api-key"),
        ("--ray-address auto --ssl-certfil=x", "mean --ssl-certfile"),
        ("--config ~nobody-at-all/a.toml", "cannot read"),
        ("--ssl-ciphers HIGH", "needs --ssl-certfile"),
        ("--ray-address auto --link-key k", "its own keys"),
        ("--ray-address auto --replicas 0", "at least 1"),
        ('--ray-address auto --ray-resources {"GPU":"1"}', "needs a number"),
        ("--lora-modules nameless", "NAME=PATH"),
        ("m --lora-modules m=path", "second model"),
        ("--disable-options min_q", "min_q"),
        ("--allowed-media-domains *.example.com", "exact host"),
        ("--chat-template missing.jinja", "missing.jinja"),
        ("--config missing.toml", "missing.toml"),
        ("--replicas 0", "--replicas.*at least 1"),
        ("--stall-timeout 0", "--stall-timeout.*at least 1"),
        ("--shutdown-timeout 2m", "--shutdown-timeout.*seconds"),
        ("--resume-timeout nan", "--resume-timeout.*seconds"),
        ("--max-idempotency-bytes lots", "--max-idempotency-bytes.*size"),
        ("--max-idempotency-bytes infM", "--max-idempotency-bytes.*size"),
        ("--admin-networks localhost", "--admin-networks.*localhost"),
    ],
)
def test_a_mistake_names_its_cause(line, cause):
    with pytest.raises(StartError, match=cause):
        serve(*line.split())


@pytest.mark.parametrize("as_saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
@pytest.mark.parametrize(
    ("name", "text"), [("a.toml", TOML), ("a.YAML", YAML)], ids=["toml", "yaml"]
)
def test_a_config_file_holds_flags_and_the_command_line_wins(tmp_path, name, text, as_saved):
    (path := tmp_path / name).write_bytes(as_saved(text).encode())
    settings = serve("--config", path)
    assert (settings.models[0].engine.model, settings.network.port, settings.models[0].names) == (
        "base",
        9000,
        ["a", "b"],
    )
    assert settings.cors.allowed_origins == ["https://chat.example"]
    assert settings.models[0].engine_flags == [
        *("--enforce-eager", "--no-enable-prefix-caching", '--hf-overrides={"rope_theta": 5}'),
        *("--max-model-len", "4096"),
    ]
    settings = serve("other", "--port", 1, "--config", path, "--no-enforce-eager")
    assert (settings.models[0].engine.model, settings.network.port) == ("other", 1)
    assert settings.cors.allowed_origins == ["https://chat.example"]
    assert settings.models[0].engine_flags.index("--no-enforce-eager") > 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port = ", "cannot read"),
        ('port = "many"', "`port`: 'many' is not a whole number"),
        ("port = [1, 2]", "`port`: takes one value"),
        ('disable-page = "yes"', "`disable-page` must be true or false"),
        ("headless = true", "--headless is not supported"),
        ('[profiles]\nmatch = "a"', r"\[\[profiles\]\]"),
        ('[[profiles]]\nmach = "a"', "mach"),
        ("[[profiles]]\n[[profiles]]", "default"),
    ],
)
def test_a_mistake_in_the_config_file(tmp_path, text, cause):
    (path := tmp_path / "a.toml").write_text(text)
    with pytest.raises(StartError, match=cause):
        serve("--config", path)


def test_a_flag_wins_over_a_template_in_the_file_that_cannot_be_read(tmp_path):
    (file := tmp_path / "a.toml").write_text(f'chat-template = "{tmp_path}/missing"')
    [model] = load_config(["--config", str(file), "--chat-template", "{{ 1 }}"]).models
    assert model.chat.chat_template == "{{ 1 }}"
    with pytest.raises(StartError, match="cannot read the chat template"):
        load_config(["--config", str(file)])


@pytest.mark.parametrize(
    ("line", "model", "flags"),
    [
        ("--trust-remote-code /models/x", "/models/x", "--trust-remote-code"),
        ("--enforce-eager gpt2 --seed 1", "gpt2", "--enforce-eager --seed 1"),
        ("-tp 2 org/x", "org/x", "-tp 2"),
        ("--seed=1 gpt2", "gpt2", "--seed=1"),
        ("--tokenizer org/x", DEFAULT_MODEL, "--tokenizer org/x"),
        (
            "--ignore-patterns a/* b/* --sizes 1 2",
            DEFAULT_MODEL,
            "--ignore-patterns a/* b/* --sizes 1 2",
        ),
    ],
)
def test_the_model_may_come_after_an_engines_flags(line, model, flags):
    [served] = load_config(line.split()).models
    assert (served.engine.model, served.engine_flags) == (model, flags.split())


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("prot", "port"), ("apikey", "api-key"), ("Host", "host"), ("replica", "replicas")],
)
def test_a_mistyped_setting_is_refused_at_once_with_its_file(tmp_path, typed, meant):
    with pytest.raises(StartError, match=f"no flag --{typed}. Did you mean --{meant}"):
        load_config([f"--{typed}", "2"])
    (path := tmp_path / "a.yaml").write_text(f"{typed}: 2")
    with pytest.raises(StartError, match=f"in {path}: .* Did you mean `{meant}`"):
        load_config(["--config", str(path)])


def test_a_length_that_is_no_number_is_refused_before_an_engine_starts():
    with pytest.raises(StartError, match=r"--max-model-len: 'lots' .* such as 4096"):
        load_config(["--max-model-len", "lots"])
