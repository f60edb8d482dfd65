"""Small files as format 1 wrote them. These samples must never be changed to suit the code."""

import hashlib
from types import SimpleNamespace

from gateway.cli.batch.workspace import Workspace
from gateway.workers.keys import read_key


def test_a_link_key_of_format_1_opens(tmp_path):
    secret, peer = "a" * 40, "b" * 40
    path = tmp_path / "front.key"
    path.write_text(f'{{"format":1,"role":"front","secret":"{secret}","peer":"{peer}"}}\n')

    key = read_key(path, "front")

    assert (key.secret, key.peer) == (secret, peer)


def test_an_unfinished_batch_command_of_format_1_carries_on(tmp_path):
    rows, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    rows.write_bytes(b"{}\n")
    digest = hashlib.sha256(rows.read_bytes()).hexdigest()
    (folder := tmp_path / "out.jsonl.headrace").mkdir()
    (folder / "state.json").write_text(
        f'{{"format":1,"input_sha256":"{digest}","target":"http://127.0.0.1:8000",'
        '"file_id":"file-1","output_sha256":null}'
    )
    workspace = Workspace(SimpleNamespace(input=rows, output=output, overwrite=False))

    with workspace.held("http://127.0.0.1:8000"):
        assert not workspace.is_new
        assert workspace.state.file_id == "file-1"
