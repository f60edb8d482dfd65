"""What a reload would change, and whether it may. It does no I/O."""

from typing import Any

from gateway.supervisor.messages import Wanted
from shared.errors import StartError

# The supervisor itself acts on these, and it is not replaced.
NEED_A_RESTART = (
    *("host", "port", "uds", "TLS", "state-dir", "records-in-memory", "Ray"),
    "disable-spare-worker",
    *("accept-workers", "link-key", "link-timeout"),
    *("log-format", "log-file", "log-rotation", "log-keep"),
)


def require_reloadable(old: Wanted, new: Wanted) -> None:
    if new.is_open and old.keys:
        raise StartError(
            "the server would have no API keys left, and anyone could use it; "
            "to run without keys, stop the server and start it again"
        )
    if fixed := [name for name in _changed(old.settings, new.settings) if name in NEED_A_RESTART]:
        raise StartError(
            f"a reload cannot change the setting for {' or '.join(fixed)}; "
            "undo that, or stop the server and start it again"
        )


def describe(old: Wanted, new: Wanted, reasons: dict[str, str]) -> dict[str, Any]:
    """`reasons` are by model, for those that get new workers."""
    before, after = ([pool.names[0] for pool in wanted.pools] for wanted in (old, new))
    return {
        "settings": _changed(old.settings, new.settings),
        "keys": {
            "added": [name for name in new.keys if name not in old.keys],
            "removed": [name for name in old.keys if name not in new.keys],
            "changed": _changed(old.keys, new.keys),
            "from_environment": new.environment_keys,
        },
        "models": {
            "added": [name for name in after if name not in before],
            "removed": [name for name in before if name not in after],
            "restarted": [name for name in after if name in before and name in reasons],
            "kept": [name for name in after if name in before and name not in reasons],
            "reasons": {name: reason for name, reason in reasons.items() if name in before},
        },
    }


def sentences(changes: dict[str, Any]) -> list[str]:
    keys, models = changes["keys"], changes["models"]
    lists = {
        "Settings changed": changes["settings"],
        "Keys added": keys["added"],
        "Keys removed": keys["removed"],
        "Keys changed": keys["changed"],
        "Keys from the environment, which a reload does not read again": keys["from_environment"],
        "Models added": models["added"],
        "Models removed": models["removed"],
        "Models with new workers": [f"{name} ({why})" for name, why in models["reasons"].items()],
        "Models that kept their workers": models["kept"],
    }
    return [f"{title}: {', '.join(names)}" for title, names in lists.items() if names]


def _changed(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [name for name, digest in new.items() if old.get(name, digest) != digest]
