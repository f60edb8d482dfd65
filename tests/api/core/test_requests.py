"""The front's handling of requests, on the echo engine."""

import time

import pytest

from gateway.api.core.body import MAX_BODY_VALUES
from tests.support.asking import CHAT, COMPLETIONS, HELLO, ask_whole, refusal
from tests.support.server import wait_for


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a",}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": "NaN"}', "temperature"),
        (b'{"prompt": "a", "temperature": 1e999}', "out of range"),
        (b'{"prompt": "\\ud83d"}', "not valid JSON"),
        ('{"prompt": "é"}'.encode("latin-1"), "UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16"), "UTF-8"),
        (b"[" * 100_000, "nested"),
        (b'["a"]', "JSON object"),
        (b"{}", "`prompt`"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_body(echo, body, cause):
    response = echo.http.post(COMPLETIONS, content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_body_as_people_save_and_type_it(echo):
    body = '\ufeff{\r\n "prompt": "né", "max_tokens": 3.0, "temperature": "0.5"\r\n}\r\n'
    assert echo.http.post(COMPLETIONS, content=body.encode()).json()["choices"][0]["text"] == "né"


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"top_p": -0.1},
        {"max_tokens": -1},
        {"max_tokens": "many"},
        {"stop": ["x"] * 33},
        {"stop": "x" * 257},
        {"logit_bias": {"5": 101}},
        {"messages": [{"role": "", "content": "Hello"}]},
        {"messages": [{"role": "user"}]},
        {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
        {"messages": [{"role": "user", "content": [""] * 50_001}]},
        {"chat_template_kwargs": {"a": [0] * 20_000}},
        {"structured_outputs": {"regex": "a" * 100_000}, "prompt": ["a"] * 1000},
        {"prompt": ["a"] * 1025},
        {"n": 128, "prompt": ["a"] * 9},
    ],
    ids=lambda options: repr(options)[:50],
)
def test_a_bad_value_is_refused_by_name(echo, options):
    error = refusal(echo, **options)
    assert error["param"] == next(iter(options))
    assert error["param"] in error["message"]


@pytest.mark.parametrize("options", [{"suffix": "end", "prompt": "a"}, {"min_p": 0.5}])
def test_an_option_is_honoured_or_refused(echo, options):
    error = refusal(echo, **options)
    assert (error["code"], error["param"]) == ("unsupported_option", next(iter(options)))


def test_null_and_neutral_fields_ask_for_nothing(echo):
    nulls = dict.fromkeys(["model", "n", "seed", "stop", "top_p", "tools", "logit_bias", "user"])
    neutral = {"min_p": 0, "tools": [], "logprobs": False, "response_format": {"type": "text"}}
    for options in (nulls, neutral, {"stream_options": {"include_usage": None}}):
        assert ask_whole(echo, max_tokens=7, **options).only.text == "HelloHe"


def test_unknown_models_and_routes(echo):
    assert refusal(echo, 404, model="gpt-4o")["code"] == "model_not_found"
    assert echo.http.post("/chat/completions").json()["error"]["code"] == "route_not_found"
    wrong_method = echo.http.get(CHAT)
    assert (wrong_method.status_code, wrong_method.headers["allow"]) == (405, "POST")


def test_served_names(launch):
    server = launch("echo", "--served-model-name", "a", "b/c").wait_until_ready()
    assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == ["a", "b/c"]
    reply = server.http.post(COMPLETIONS, json={"model": "b/c", "prompt": "x"}).json()
    assert reply["model"] == "b/c"
    assert abs(reply["created"] - time.time()) < 600
    refusal(server, 404, model="echo")


def test_a_body_of_too_many_values(echo):
    response = echo.http.post(
        COMPLETIONS, content=b'{"prompt": [' + b"1," * MAX_BODY_VALUES + b"1]}"
    )
    assert (response.status_code, response.json()["error"]["code"]) == (413, "body_too_large")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:9999"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"origin": "http://localhost:3000"}, 200),
        ({"host": "example.com"}, 403),
        ({"host": "127.0.0.1.example.com"}, 403),
        ({"origin": "https://example.com"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_a_web_page_cannot_drive_a_loopback_server(echo, headers, status):
    body = {"messages": HELLO, "max_tokens": 1}
    assert echo.http.post(CHAT, json=body, headers=headers).status_code == status


def test_a_full_queue_refuses_until_there_is_room(launch):
    server = launch("echo", "--max-num-seqs", "1", "--max-num-queued-reqs", "2").wait_until_ready()
    short = {"prompt": "a", "max_tokens": 1}
    with server.stream(COMPLETIONS, {"prompt": "a", "max_tokens": 900_000, "n": 3}):
        response = server.http.post(COMPLETIONS, json=short)
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    wait_for(lambda: server.http.post(COMPLETIONS, json=short).status_code == 200)


def test_only_listed_origins_may_call(launch):
    flags = ["--allowed-origins", '["https://chat.example"]', "--allowed-methods", "post"]
    flags += ["--allowed-headers", '["x-mine"]']
    server = launch("echo", *flags, "--allow-credentials").wait_until_ready()
    asked = {"origin": "https://chat.example", "access-control-request-method": "POST"}
    headers = server.http.options(CHAT, headers=asked).headers
    assert headers["access-control-allow-methods"] == "POST"
    assert headers["access-control-allow-credentials"] == "true"
    for name, status in (("x-mine", 200), ("x-other", 400)):
        wanted = {"access-control-request-headers": name}
        assert server.http.options(CHAT, headers=asked | wanted).status_code == status
    for body in ({"messages": HELLO, "max_tokens": 1, "stream": True}, {}):
        response = server.http.post(CHAT, json=body, headers={"origin": asked["origin"]})
        assert response.headers["access-control-allow-origin"] == asked["origin"]
    assert (
        server.http.options(CHAT, headers=asked | {"origin": "https://x.example"}).status_code
        == 403
    )
