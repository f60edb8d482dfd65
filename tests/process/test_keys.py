"""A server with keys: who gets in, to what, and how much."""

from functools import partial

import openai
import pytest

import gateway.api.app  # noqa: F401 (it declares the routes)
from bench.servers import SIMULATED
from gateway.api.core.route import ROUTES
from tests.support.asking import COMPLETIONS
from tests.support.readings import samples
from tests.support.server import Server, wait_for

PUBLIC = {"/live": 200, "/health": 200, "/version": 200, "/health/": 404}  # no --enable-rl
CONFIG = """\
api-key = ["sk-plain", "sk-other"]
admin-key = "sk-admin"
enable-log-requests = true
log-level = "debug"
allowed-origins = ["https://chat.example"]
step-seconds = 0.001
keys = [
  { name = "nightly", key = "sk-nightly", class = "bulk" },
  { name = "few", key = "sk-few", requests-per-minute = 2 },
  { name = "brief", key = "sk-brief", tokens-per-minute = 10 },
  { name = "single", key = "sk-single", max-concurrent-requests = 1 },
  { name = "narrow", key = "sk-narrow", models = ["second"] },
]
models = [{ model = "first" }, { model = "second", served-model-name = ["second", "alias"] }]
"""
SHORT = {"prompt": "abc", "max_tokens": 3}
CHAT = {"messages": [{"role": "user", "content": "abc"}], "max_tokens": 3}


def bearer(name):
    return {"authorization": f"Bearer sk-{name}"}


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "a.toml").write_text(CONFIG)
    with Server("--config", str(path), engine=SIMULATED) as server:
        server.wait_until_ready()
        wait_for(lambda: server.http.get("/health").json()["status"] == "ok")
        yield server
        assert "sk-" not in server.log


def complete(server, name, headers=(), **options):
    return server.http.post(COMPLETIONS, json=SHORT | options, headers=bearer(name) | dict(headers))


RL_ROUTES = [(r.method, r.path) for r in ROUTES if "--enable-rl" in r.hint]


def test_every_route_outside_the_public_list_refuses_a_missing_or_wrong_key(keyed):
    routes = [(r.method, r.path) for r in ROUTES if r.path != "/" and r.summary]
    assert {path for _, path in routes} > PUBLIC.keys()
    wrong = [{}, bearer("plai"), bearer("plain2"), {"authorization": "sk-plain"}, {"x-api-key": ""}]
    for method, path in [*routes, ("GET", "/nowhere"), ("GET", "/health/../metrics")]:
        for headers in wrong:
            response = keyed.http.request(method, path.replace("{name:path}", "x"), headers=headers)
            assert response.status_code == PUBLIC.get(path, 401), (path, headers)
    assert response.json()["error"]["code"] == "invalid_api_key"
    assert response.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize(
    "headers",
    [
        {"authorization": "bearer  sk-plain"},
        {"x-api-key": "sk-plain", "authorization": "Basic cHJveHk6eA=="},
        {**bearer("plain"), "host": "llm.example"},  # a proxy's, which a keyless server refuses
    ],
)
def test_a_key_as_clients_send_it(keyed, headers):
    assert keyed.http.get("/v1/models", headers=headers).status_code == 200


def test_a_page_can_ask_first_without_a_key_and_read_its_refusal(keyed):
    origin = {"origin": "https://chat.example"}
    asking = {**origin, "access-control-request-method": "POST"}
    assert keyed.http.options(COMPLETIONS, headers=asking).status_code == 200
    refused = keyed.http.post(COMPLETIONS, headers=origin)
    assert refused.headers["access-control-allow-origin"] == origin["origin"]


def test_only_an_admin_key_restarts_even_from_loopback(keyed):
    restart = "/admin/restart?model=second"
    assert keyed.http.post(restart, headers=bearer("plain")).status_code == 403
    by_proxy = {**bearer("admin"), "x-forwarded-for": "203.0.113.9"}
    assert keyed.http.post(restart, headers=by_proxy).status_code == 200
    assert keyed.replicas == [("ready", 0), ("ready", 1)]


def test_the_trainers_routes_need_an_admin_key(keyed):
    for method, path in RL_ROUTES:
        plain, admin = (
            keyed.http.request(method, path, headers=bearer(k)) for k in ("plain", "admin")
        )
        assert plain.status_code == PUBLIC.get(path, 403)
        assert "--enable-rl" in admin.json()["error"]["message"]


def test_admin_networks_stand_in_for_the_key_on_admin_routes_alone(launch):
    server = launch("echo", "--api-key", "k", "--admin-networks", "127.0.0.1").wait_until_ready()
    assert server.http.post("/admin/restart").status_code == 200
    assert server.http.get("/v1/models").status_code == 401


def test_a_mistyped_flag_does_not_print_the_key(launch):
    server = launch("echo", "--apikey", "sk-hush", "--api-keys=sk-hush")
    assert "--apikey. Did you mean --api-key?" in server.fatal_error()
    assert "sk-hush" not in server.log


def test_a_bulk_key_cannot_lift_its_requests(keyed):
    reply = complete(keyed, "nightly", service_tier="priority", priority=-100).json()
    assert reply["service_tier"] == "flex"


def test_a_key_sees_only_its_models(keyed):
    listed = keyed.http.get("/v1/models", headers=bearer("narrow")).json()["data"]
    assert [card["id"] for card in listed] == ["second", "alias"]
    assert complete(keyed, "narrow").json()["model"] == "second"
    for path in (COMPLETIONS, "/tokenize", "/tokenizer_info?model=first", "/v1/models/first"):
        method = "GET" if "first" in path else "POST"
        body = {**SHORT, "model": "first"}
        response = keyed.http.request(method, path, json=body, headers=bearer("narrow"))
        assert response.json()["error"]["message"].endswith("has 'second', 'alias'."), path


def test_requests_per_minute(keyed):
    with openai.OpenAI(base_url=f"{keyed.url}/v1", api_key="sk-few", max_retries=0) as client:
        create = partial(client.chat.completions.with_raw_response.create, **CHAT)
        headers = [create(model="first").headers for _ in range(2)]
        with pytest.raises(openai.RateLimitError) as raised:
            create(model="second")
    assert [h["x-ratelimit-remaining-requests"] for h in headers] == ["1", "0"]
    refusal = raised.value.response.headers
    assert (raised.value.code, refusal["x-ratelimit-limit-requests"]) == (
        "rate_limit_exceeded",
        "2",
    )
    assert 1 < int(refusal["retry-after"]) <= 30 < int(refusal["x-ratelimit-reset-requests"][:-1])


def test_tokens_per_minute(keyed):
    assert complete(keyed, "brief").headers["x-ratelimit-remaining-tokens"] == "4"
    assert complete(keyed, "brief", max_tokens=100).status_code == 200
    refused = complete(keyed, "brief")
    assert (refused.status_code, refused.headers["x-ratelimit-remaining-tokens"]) == (429, "0")
    assert int(refused.headers["retry-after"]) > 500


def test_concurrent_requests(keyed):
    endless = {**SHORT, "max_tokens": 30_000, "stream": True}
    with keyed.http.stream("POST", COMPLETIONS, json=endless, headers=bearer("single")):
        assert [complete(keyed, name).status_code for name in ("single", "plain")] == [429, 200]
    wait_for(lambda: complete(keyed, "single").status_code == 200)


def test_idempotency_keys_are_private_to_their_api_key(keyed):
    same = {"idempotency-key": "1"}
    first, again, foreign = (complete(keyed, n, same).json() for n in ("plain", "plain", "other"))
    assert first["id"] == again["id"] != foreign["id"]


def test_cached_tokens_tell_nothing_of_another_keys_prompts(keyed):
    replies = [complete(keyed, name, prompt="x" * 100) for name in ("plain", "plain", "other")]
    cached = [r.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies]
    assert cached == [0, 96, 0]


@pytest.mark.parametrize(("name", "keys", "models"), [("narrow", 1, 1), ("admin", 8, 2)])
def test_only_an_admin_sees_what_other_keys_use(keyed, name, keys, models):
    status = keyed.http.get("/status", headers=bearer(name)).json()
    assert (len(status["keys"]), len(status["models"])) == (keys, models)
    labels = [sample.labels for sample in samples(keyed, headers=bearer(name))]
    assert {each["key"] for each in labels if "key" in each} == {k["name"] for k in status["keys"]}
    assert len({each["model_name"] for each in labels if "model_name" in each}) == models


def test_no_worker_inherits_a_variable_that_holds_a_key(launch, tmp_path):
    (config := tmp_path / "a.toml").write_text('[[keys]]\nname = "team"\nkey-env = "TEAM_KEY"')
    keys = {
        "HEADRACE_API_KEY": "a",
        "VLLM_API_KEY": "b",
        "HEADRACE_ADMIN_KEY": "c",
        "TEAM_KEY": "d",
    }
    server = launch("echo", "--config", config, env=keys | {"OTHER": "e"}).wait_until_ready()
    for restarts in (1, 2):
        inherited = server.worker.environ()
        assert (inherited.keys() & keys, inherited["OTHER"]) == (set(), "e")
        server.worker.kill()
        wait_for(lambda restarts=restarts: server.replicas == [("ready", restarts)])


def test_nor_does_an_engine_on_another_machine(spread):
    front, node = spread.front(), spread.worker(env={"HEADRACE_API_KEY": "a", "OTHER": "b"})
    front.wait_until_ready()
    assert node.worker.environ().keys() & {"HEADRACE_API_KEY", "OTHER"} == {"OTHER"}
