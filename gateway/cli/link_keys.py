"""`headrace link-keys`."""

from gateway.cli.flags import SUMMARIES, Parser
from gateway.paths import from_home
from gateway.remote.keys import write_keys


def make_link_keys(arguments: list[str]) -> None:
    parser = Parser(
        prog="headrace link-keys", description=f"{SUMMARIES['link-keys'].capitalize()}."
    )
    parser.add_argument(
        "folder", type=from_home, metavar="DIR", help="for front.key and worker.key"
    )
    front, worker = write_keys(parser.parse_args(arguments).folder)
    print(f"For `headrace serve`:  --link-key {front}\nFor `headrace worker`: --link-key {worker}")
