"""A route's declaration decides its access, its errors, its schema and its use in batches."""

import re

import pytest

from gateway.api.core.body import json_response
from gateway.api.core.route import ROUTES, Access, route
from tests.support.batches import Batches
from tests.support.server import ROOT, wait_for

KEYS = ("--api-key", "plain", "--admin-key", "root")


@pytest.fixture
def declare():
    """Routes that a test declares are gone after it."""
    known = list(ROUTES)
    yield
    ROUTES[:] = known


async def nothing(context, request):
    """Do nothing."""
    return json_response({})


@pytest.mark.usefixtures("declare")
def test_each_access_lets_in_only_its_own_keys(launch):
    for access in Access:
        route("GET", f"/{access.name}/{{id}}", access)(nothing)
    server = launch("echo", *KEYS)

    def statuses(access):
        headers = [{}, {"x-api-key": "plain"}, {"x-api-key": "root"}]
        return [server.http.get(f"/{access.name}/1", headers=h).status_code for h in headers]

    assert list(map(statuses, Access)) == [[200, 200, 200], *[[401, 200, 200]] * 2, [401, 403, 200]]


def test_access_has_no_default_and_a_route_is_declared_once():
    with pytest.raises(TypeError, match="access"):
        route("GET", "/new")
    with pytest.raises(ValueError, match="GET /status is declared twice"):
        route("GET", "/status", Access.PUBLIC)(nothing)


@pytest.mark.usefixtures("declare")
def test_the_docs_dialect_gets_all_that_a_built_in_one_has(launch):
    page = (ROOT / "docs/CONTRIBUTING.md").read_text()
    exec(re.search("```python\n(.*?)```", page, re.DOTALL)[1], {"__name__": "shout"})
    server, body = launch("echo", "--disable-options", "seed"), {"text": "hi", "max_tokens": 200}

    def post(**options):
        return server.http.post("/shout", json=body | options, headers={"idempotency-key": "a"})

    assert post(seed=1).json()["error"]["param"] == "seed"
    assert (post().json(), post(text="ho").status_code) == ({"texts": ["HI" * 100]}, 409)
    with server.stream("/shout", body | {"max_tokens": 900_000}) as events:
        assert next(events)["texts"][0].startswith("H")
    operation = server.http.get("/openapi.json").json()["paths"]["/shout"]["post"]
    assert operation["summary"] == "Continue a text in capitals"
    batch = Batches(server).run([{"custom_id": "a", "url": "/shout", "body": body}])
    assert batch.request_counts.completed == 1


def test_an_unknown_path_has_the_errors_of_the_route_above_it(echo):
    assert echo.http.get("/v1/messages/batches").json()["error"]["type"] == "not_found_error"
    assert echo.http.get("/v1/other").json()["error"]["code"] == "route_not_found"
    response = echo.http.put("/v1/files")
    assert (response.status_code, response.headers["allow"]) == (405, "GET, HEAD, POST")
    assert echo.http.head("/live").status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_the_job_on_a_stock_server(launch, stream):
    def started():
        return server.http.get("/status").json()["models"][0]["interactive"]["started"]

    server = launch("echo")
    with server.send_raw("/v1/completions", {"prompt": "never scheduled", "stream": stream}):
        wait_for(started)
    wait_for(lambda: not started())


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"input": "a" * 2_000_000}, "input", "`input` alone"),
        ({"input": "a", "top_logprobs": 1}, "top_logprobs", "support `top_logprobs`"),
        (
            {"input": "a", "max_output_tokens": 1, "min_tokens": 2},
            "min_tokens",
            "`max_output_tokens`",
        ),
        (
            {"input": "a", "text": {"format": {"type": "json_object"}}, "ignore_eos": True},
            "ignore_eos",
            "`text.format`",
        ),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]},
            "input",
            "image in `input`",
        ),
        # What a client wrote is quoted as it was, even if it is the name of a chat's field.
        ({"input": [{"type": "`messages`"}]}, "input", "'`messages`' items"),
    ],
)
def test_an_error_names_the_dialects_own_field(echo, body, field, words):
    error = echo.http.post("/v1/responses", json=body).json()["error"]
    assert (error["param"], words in error["message"]) == (field, True), error
