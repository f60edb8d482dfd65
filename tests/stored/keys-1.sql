-- Written by a server of format 1. Never edit it.
BEGIN TRANSACTION;
CREATE TABLE keys (
        revision INTEGER PRIMARY KEY AUTOINCREMENT,  -- each change of a key takes the next
        id TEXT NOT NULL UNIQUE,
        name TEXT NOT NULL UNIQUE,
        record TEXT NOT NULL
    );
INSERT INTO "keys" VALUES(1,'6aae42a20382582985d44ab282cf5e7d','ops','{"id":"6aae42a20382582985d44ab282cf5e7d","name":"ops","hash":"cb2d555297e5a132623a4bf93cd87521fcffa6861126cfad18b98f5d296d1e89","created_at":1798597012,"settings":{"admin":true,"metrics_only":false,"class":"interactive","weight":1,"models":null,"max_concurrent_requests":null,"requests_per_minute":null,"tokens_per_minute":null,"tokens_per_day":null,"tokens_per_month":null},"expires_at":null,"old_hash":null,"old_until":0}');
INSERT INTO "keys" VALUES(3,'312d6715594a54740ef9ca8d9d11b4d1','équipe','{"id":"312d6715594a54740ef9ca8d9d11b4d1","name":"équipe","hash":"fe83c4055ce67e7e6f60e9ee363257dc3444e26e2699d7ec875660416a64c233","created_at":1798597012,"settings":{"admin":false,"metrics_only":false,"class":"bulk","weight":2.5,"models":["demo"],"max_concurrent_requests":8,"requests_per_minute":600,"tokens_per_minute":90000,"tokens_per_day":5000000,"tokens_per_month":100000000},"expires_at":4102444800,"old_hash":"351ea3a6066cabf4eb5a168e90052561bc7b78fe7820e6fc8d93a8990e655829","old_until":1798597012.7587373}');
INSERT INTO "keys" VALUES(4,'c5df7622d03f47675848dbe078fbb8e7','scraper','{"id":"c5df7622d03f47675848dbe078fbb8e7","name":"scraper","hash":"2de171a470c90d5c1e06504915e23156531fba96a769f8f36177296d68f5396c","created_at":1798597012,"settings":{"admin":false,"metrics_only":true,"class":"interactive","weight":1,"models":null,"max_concurrent_requests":null,"requests_per_minute":null,"tokens_per_minute":null,"tokens_per_day":null,"tokens_per_month":null},"expires_at":null,"old_hash":null,"old_until":0}');
CREATE TABLE store(tag);
INSERT INTO "store" VALUES('d5920028');
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('keys',5);
COMMIT;
PRAGMA user_version = 1;
