"""Queries on request records, as many arrive together."""

import asyncio

from gateway.storage.group_commit import GroupCommit
from gateway.storage.record_schema import About, NewRecord, Part
from gateway.storage.record_table import NoRoomError, RecordLimits

ABOUT = About(path="/", model="m", settings_hash="", request_id="", created_at=0)


def with_database(tmp_path, work):
    async def run():
        database = GroupCommit(tmp_path / "records", 1, RecordLimits(50_000, lambda: 1, 300, 300))
        await database.open()
        try:
            return await work(database)
        finally:
            await database.close()

    return asyncio.run(run())


def insert(database, name, size=0, key=None):
    new = NewRecord(name, "me", ABOUT, {Part.HEAD: bytes(size)}, key)
    return database.run(lambda table: table.insert(new))


def test_a_refusal_spoils_no_other_query_of_its_commit(tmp_path):
    async def work(database):
        inserts = [insert(database, *one) for one in [("a", 0, "k"), ("b", 60_000), ("c", 0, "k")]]
        first, large, twin = await asyncio.gather(*inserts, return_exceptions=True)
        assert (first, type(large), twin) == (True, NoRoomError, False)
        return [
            await database.run(lambda table, name=name: table.is_running(name)) for name in "abc"
        ]

    assert with_database(tmp_path, work) == [True, False, False]


def test_erasing_is_in_the_way_of_no_commit(tmp_path):
    async def work(database):
        for name in map(str, range(30)):
            erasing = asyncio.create_task(database.erase_deleted())
            await asyncio.sleep(0)  # it has reached the thread, and the commit is right behind it
            await asyncio.gather(erasing, insert(database, name))
            await database.run(lambda table, name=name: table.end(name, None, {}, has_failed=False))
            await database.run(lambda table, name=name: table.delete(name))
        return await database.run(lambda table: table.stored(None, "29", []))

    assert with_database(tmp_path, work) is None
