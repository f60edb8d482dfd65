-- Written by a server of format 1. Never edit it.
BEGIN TRANSACTION;
CREATE TABLE totals (
        period TEXT NOT NULL,   -- such as 2026-12-29, or 2026-12
        owner TEXT NOT NULL,
        tokens INTEGER NOT NULL,
        PRIMARY KEY (period, owner)
    ) WITHOUT ROWID
    ;
INSERT INTO "totals" VALUES('2026-12','id:312d6715594a54740ef9ca8d9d11b4d1',94);
INSERT INTO "totals" VALUES('2026-12','id:5f35d6ae675c141df9435d51b4a17494',47);
INSERT INTO "totals" VALUES('2026-12','id:6aae42a20382582985d44ab282cf5e7d',18);
INSERT INTO "totals" VALUES('2026-12-30','id:312d6715594a54740ef9ca8d9d11b4d1',94);
INSERT INTO "totals" VALUES('2026-12-30','id:5f35d6ae675c141df9435d51b4a17494',47);
INSERT INTO "totals" VALUES('2026-12-30','id:6aae42a20382582985d44ab282cf5e7d',18);
CREATE TABLE usage (
        hour INTEGER NOT NULL,  -- its start, in Unix time
        owner TEXT NOT NULL,
        key TEXT NOT NULL,
        model TEXT NOT NULL,
        kind TEXT NOT NULL,
        is_bulk INTEGER NOT NULL,
        is_batch INTEGER NOT NULL,
        requests INTEGER NOT NULL,
        input_tokens INTEGER NOT NULL,
        cached_tokens INTEGER NOT NULL,
        output_tokens INTEGER NOT NULL,
        PRIMARY KEY (hour, owner, key, model, kind, is_bulk, is_batch)
    ) WITHOUT ROWID;
INSERT INTO "usage" VALUES(1798596000,'id:312d6715594a54740ef9ca8d9d11b4d1','équipe','demo','completions',1,0,2,80,32,14);
INSERT INTO "usage" VALUES(1798596000,'id:5f35d6ae675c141df9435d51b4a17494','gone','demo','completions',0,0,1,40,0,7);
INSERT INTO "usage" VALUES(1798596000,'id:6aae42a20382582985d44ab282cf5e7d','ops','demo','completions',1,1,2,10,0,8);
COMMIT;
PRAGMA user_version = 1;
