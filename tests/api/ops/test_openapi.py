"""GET /openapi.json."""

import re

import jsonschema
import openapi_spec_validator
import pytest

from gateway.api.core.route import ROUTES
from tests.support.asking import CHAT, COMPLETIONS, HELLO
from tests.support.dialects import MESSAGES, RESPONSES


def operations(document):
    return {f"{m.upper()} {path}" for path, methods in document["paths"].items() for m in methods}


def test_the_document_is_valid_and_has_every_route(echo):
    document = echo.http.get("/openapi.json").json()
    openapi_spec_validator.validate(document)
    declared = {f"{route.method} {route.path.replace(':path', '')}" for route in ROUTES}
    left_out = {name for name in declared if re.search(r"/page/|_lora_adapter", name)}
    left_out |= {f"{route.method} {route.path}" for route in ROUTES if "--enable-rl" in route.hint}
    assert operations(document) == declared - left_out
    assert len(left_out) > 7  # the page's files, and the routes that need a flag


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HELLO, "max_tokens": 1}),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 1}),
        (RESPONSES, {"input": HELLO, "max_output_tokens": 1}),
        (MESSAGES, {"messages": HELLO, "max_tokens": 1}),
    ],
)
def test_the_schemas_agree_with_the_server(echo, path, body):
    document = echo.http.get("/openapi.json").json()
    operation = document["paths"][path]["post"]

    def fits(value, part):
        schema = {
            **part["content"]["application/json"]["schema"],
            "components": document["components"],
        }
        return jsonschema.Draft202012Validator(schema).is_valid(value)

    assert echo.http.post(path, json=body).is_success
    assert fits(body, operation["requestBody"])
    for wrong in ({"temperature": -1}, {next(iter(body)): 7}):
        reply = echo.http.post(path, json=body | wrong)
        assert (reply.status_code, fits(body | wrong, operation["requestBody"])) == (400, False)
        assert fits(reply.json(), operation["responses"]["default"])


def test_with_keys_it_says_which_routes_need_one(launch):
    server = launch("echo", "--api-key", "k").wait_until_listening()
    document = server.http.get("/openapi.json", headers={"x-api-key": "k"}).json()
    openapi_spec_validator.validate(document)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            is_refused = server.http.request(method, path).status_code == 401
            assert is_refused == ("security" in operation), path


def test_flags_turn_off_the_document_and_the_page(launch):
    server = launch("echo", "--disable-fastapi-docs", "--disable-page").wait_until_listening()
    for path in ("/openapi.json", "/", "/page/main.js"):
        assert server.http.get(path).status_code == 404
