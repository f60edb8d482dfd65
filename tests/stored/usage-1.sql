-- Written by a server of format 1. Never edit it.
BEGIN TRANSACTION;
CREATE TABLE totals (
        period TEXT NOT NULL,   -- such as 2026-12-29, or 2026-12
        owner TEXT NOT NULL,
        tokens INTEGER NOT NULL,
        PRIMARY KEY (period, owner)
    ) WITHOUT ROWID
    ;
INSERT INTO "totals" VALUES('2026-12','id:59117bac7fd67949707629b7c9492dc7',18);
INSERT INTO "totals" VALUES('2026-12','id:5b7936c672aafca122b2c12881c1e30d',94);
INSERT INTO "totals" VALUES('2026-12','id:eb37a379c6356d830ccf3c2280fcc65a',47);
INSERT INTO "totals" VALUES('2026-12-30','id:59117bac7fd67949707629b7c9492dc7',18);
INSERT INTO "totals" VALUES('2026-12-30','id:5b7936c672aafca122b2c12881c1e30d',94);
INSERT INTO "totals" VALUES('2026-12-30','id:eb37a379c6356d830ccf3c2280fcc65a',47);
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
INSERT INTO "usage" VALUES(1798592400,'id:59117bac7fd67949707629b7c9492dc7','ops','demo','completions',1,1,2,10,0,8);
INSERT INTO "usage" VALUES(1798592400,'id:5b7936c672aafca122b2c12881c1e30d','équipe','demo','completions',1,0,2,80,32,14);
INSERT INTO "usage" VALUES(1798592400,'id:eb37a379c6356d830ccf3c2280fcc65a','gone','demo','completions',0,0,1,40,0,7);
COMMIT;
PRAGMA user_version = 1;
