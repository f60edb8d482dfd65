"""Adds up the ledger as OpenAI's usage API does.

SQLite also writes the JSON. It holds no GIL meanwhile, so a large report holds up no stream.
"""

import json
import math
import sqlite3
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from gateway.config.values import LAST_TIME
from gateway.telemetry.usage import DAY, HOUR, Kind
from shared.errors import invalid

# A page ends early, after the bucket that takes it past this.
MAX_PAGE_BYTES = 8 * 2**20

_Time = Annotated[float, Meta(ge=0, le=LAST_TIME)]
Group = Literal["api_key_id", "model", "batch", "service_tier", "project_id", "user_id"]

# Each width's seconds, and the default and the largest number of buckets in a page.
_WIDTHS = {"1h": (HOUR, 24, 168), "1d": (DAY, 7, 31)}
_GROUPS: dict[Group, str] = {
    "project_id": "NULL",
    "user_id": "NULL",
    "api_key_id": "key",
    "model": "model",
    "batch": "json(iif(is_batch, 'true', 'false'))",
    "service_tier": "iif(is_bulk, 'flex', 'default')",
}
_SUMS = {
    "num_model_requests": "requests",
    "input_tokens": "input_tokens",
    "input_cached_tokens": "cached_tokens",
    "output_tokens": "output_tokens",
}


class UsageQuery(Struct, frozen=True):
    start_time: _Time
    end_time: _Time | None = None
    bucket_width: Literal["1m", "1h", "1d"] = "1d"
    group_by: list[Group] = []
    api_key_ids: list[str] = []
    models: list[str] = []
    batch: bool | None = None
    limit: Annotated[int, Meta(ge=1)] | None = None
    page: _Time | None = None  # the start of its first bucket


def report(
    database: sqlite3.Connection, kind: Kind, query: UsageQuery, owner: str | None, now: float
) -> bytes:
    """One page. With no `owner`, it covers every key."""
    width, limit = _width_and_limit(query)
    start = int(max(query.start_time, query.page or 0)) // HOUR * HOUR
    end = query.end_time or int(now) + 1
    last_stop = math.ceil((query.end_time or LAST_TIME) / HOUR) * HOUR
    statement, size = _statement(kind, query, owner), 0
    values: dict[str, Any] = {"kind": kind, "owner": owner, "batch": query.batch}
    values |= {"keys": json.dumps(query.api_key_ids), "models": json.dumps(query.models)}
    buckets: list[dict[str, Any]] = []
    while start < end and len(buckets) < limit and size < MAX_PAGE_BYTES:
        stop = min((start // width + 1) * width, last_stop)
        [(results,)] = database.execute(statement, values | {"start": start, "stop": stop})
        bucket = {"object": "bucket", "start_time": start, "end_time": stop}
        buckets.append(bucket | {"results": msgspec.Raw(results)})
        start, size = stop, size + len(results)
    more = {"has_more": start < end, "next_page": str(start) if start < end else None}
    return msgspec.json.encode({"object": "page", "data": buckets, **more})


def _width_and_limit(query: UsageQuery) -> tuple[int, int]:
    if query.bucket_width not in _WIDTHS:
        raise invalid("bucket_width", "Usage is kept by the hour, so `bucket_width` is 1h or 1d.")
    width, default, most = _WIDTHS[query.bucket_width]
    if (limit := query.limit or default) > most:
        message = f"`limit` may be at most {most} with a `bucket_width` of {query.bucket_width}."
        raise invalid("limit", message)
    if query.end_time is not None and query.end_time <= query.start_time:
        raise invalid("end_time", "`end_time` must be after `start_time`.")
    return width, limit


def _statement(kind: Kind, query: UsageQuery, owner: str | None) -> str:
    """No text of the client's is in it."""
    conditions = {
        "hour >= :start AND hour < :stop AND kind = :kind": True,
        "owner = :owner": owner is not None,
        "is_batch = :batch": query.batch is not None,
        "key IN (SELECT value FROM json_each(:keys))": bool(query.api_key_ids),
        "model IN (SELECT value FROM json_each(:models))": bool(query.models),
    }
    groups = {name: sql if name in query.group_by else "NULL" for name, sql in _GROUPS.items()}
    fields = {"object": f"'organization.usage.{kind}.result'"}
    fields |= {name: f"sum({column})" for name, column in _SUMS.items()} | groups
    return f"""
        SELECT CAST(json_group_array(json(result)) AS BLOB) FROM (
            SELECT json_object({", ".join(f"'{n}', {sql}" for n, sql in fields.items())}) AS result
            FROM usage WHERE {" AND ".join(sql for sql, holds in conditions.items() if holds)}
            GROUP BY {", ".join(groups.values())}
        )
    """
