"""Servers whose models come and go, on the simulated engine."""

from bench.simulated import answer_to
from tests.support.asking import COMPLETIONS
from tests.support.server import wait_for


def config_of(folder, top="", **models):
    """Each model's further lines are given under its name."""
    tables = [f'[[models]]\nmodel = "{name}"\n{lines}\n' for name, lines in models.items()]
    (path := folder / "models.toml").write_text("\n".join([top, *tables]))
    return path


def states(server):
    return {m["name"]: m["state"] for m in server.http.get("/admin/models").json()["data"]}


def until_states(server, **wanted):
    wait_for(lambda: states(server) == wanted)


def check_answer(server, model, tokens=5, **options):
    body = {"model": model, "prompt": model, "max_tokens": tokens, **options}
    reply = server.http.post(COMPLETIONS, json=body)
    assert reply.status_code == 200, reply.text
    assert reply.json()["choices"][0]["text"] == answer_to(model, tokens)


def text_of(chunks):
    return "".join(chunk["choices"][0]["text"] for chunk in chunks if chunk != "[DONE]")
