"""The real Claude Code and Codex, started by `headrace launch`, with only loopback to reach."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.agent_engine import AGENT_ENGINE, CONTEXT, DONE
from tests.support.server import wait_for

KEY = "k-8c1f0e77"
ARGUMENTS = {
    "claude": ["--print", "--allowedTools=Bash(sh step.sh:*)"],
    "codex": ["exec", "--skip-git-repo-check", "-c", 'sandbox_mode="danger-full-access"'],
}
# The user's own settings, which name another server.
SETTINGS = {
    ".claude/settings.json": json.dumps(
        {"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9", "ANTHROPIC_AUTH_TOKEN": "other"}}
    ),
    ".codex/config.toml": 'model = "other"\n',
}


class Session:
    def __init__(self, launch, agents, folder, agent, results):
        self.folder, self._agent = folder, agent
        for name, text in SETTINGS.items():
            (folder / "home" / name).parent.mkdir(parents=True)
            (folder / "home" / name).write_text(text)
        (work := folder / "work").mkdir()
        (work / "step.sh").write_text('echo "$1" >> ran; cat "part-$1"')
        for step, text in enumerate(results, 1):
            (work / f"part-{step}").write_text(f"STEP {step} of {len(results)}\n{text}")
        flags = ["--folder", folder, "--api-key", KEY, "--admin-key", f"admin-{KEY}"]
        self.server = launch("scripted", *flags, engine=AGENT_ENGINE).wait_until_ready()
        self._environment = {
            "PATH": f"{agents}:{os.defpath}",
            "HOME": str(folder / "home"),
            "HEADRACE_API_KEY": KEY,
        }

    def start(self, *arguments):
        command = [Path(sys.executable).with_name("headrace"), "launch", self._agent]
        command += [
            "--url",
            self.server.url,
            "--",
            *ARGUMENTS[self._agent],
            *arguments,
            "Run the steps.",
        ]
        with (self.folder / "output").open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            return subprocess.Popen(
                command, cwd=self.folder / "work", env=self._environment, **streams
            )

    @property
    def output(self):
        return (self.folder / "output").read_text()[-3000:]

    @property
    def journal(self):
        return list(map(json.loads, (self.folder / "journal").read_text().splitlines()))

    @property
    def steps_run(self):
        return list(map(int, (self.folder / "work/ran").read_text().split()))


@pytest.mark.own_network
@pytest.mark.parametrize("agent", ARGUMENTS)
def test_a_session_outgrows_the_context_and_outlives_a_kill_and_a_reload(
    launch, agents, tmp_path, agent
):
    steps, words = 30, 1200
    assert steps * words > CONTEXT
    session = Session(launch, agents, tmp_path, agent, ["so " * words] * steps)
    server = session.server
    admin = {"authorization": f"Bearer admin-{KEY}"}
    faults = {
        2: lambda: server.worker.kill(),
        20: lambda: server.http.post("/admin/reload", headers=admin).raise_for_status(),
    }
    for step in faults:
        (tmp_path / f"pause-{step}").touch()
    front = server.front
    with session.start() as process:
        try:
            for step, fault in faults.items():
                reached = tmp_path / f"pause-{step}.reached"
                wait_for(lambda: reached.exists() or process.poll() is not None, 200)  # noqa: B023
                assert process.poll() is None, session.output
                assert KEY not in Path(f"/proc/{process.pid}/cmdline").read_text()
                fault()
                (tmp_path / f"pause-{step}").unlink()
            assert process.wait(200) == 0, session.output
        finally:
            process.kill()
    journal = session.journal
    assert DONE in session.output
    assert session.steps_run == list(range(1, steps + 1))
    assert "summary" in [entry["kind"] for entry in journal]
    assert 2 in [entry["step"] for entry in journal if entry.get("after")], "it was resumed"
    assert set(server.fronts) - {front}
    for name, text in SETTINGS.items():
        assert (tmp_path / "home" / name).read_text() == text


@pytest.mark.own_network
@pytest.mark.parametrize("agent", ARGUMENTS)
def test_an_agent_that_is_refused_for_a_full_context_compacts_and_goes_on(
    launch, agents, tmp_path, agent
):
    """Each digit is a token, so an agent's own estimate of this result is far too low."""
    before = {"claude": 2, "codex": 5}[agent]
    results = [*["so " * 2500] * before, "1" * 16_000, "so"]
    session = Session(launch, agents, tmp_path, agent, results)
    uncut = ["-c", "tool_output_token_limit=9000"] if agent == "codex" else []
    with session.start(*uncut) as process:
        try:
            assert process.wait(200) == 0, session.output
        finally:
            process.kill()
    kinds = [entry["kind"] for entry in session.journal]
    assert "summary" in kinds[kinds.index("refusal") :]
    assert (kinds[-1], session.steps_run) == ("end", list(range(1, len(results) + 1)))
