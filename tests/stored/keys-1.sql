-- Written by a server of format 1. Never edit it.
BEGIN TRANSACTION;
CREATE TABLE keys (
        revision INTEGER PRIMARY KEY AUTOINCREMENT,  -- each change of a key takes the next
        id TEXT NOT NULL UNIQUE,
        name TEXT NOT NULL UNIQUE,
        record TEXT NOT NULL
    );
INSERT INTO "keys" VALUES(1,'59117bac7fd67949707629b7c9492dc7','ops','{"id":"59117bac7fd67949707629b7c9492dc7","name":"ops","hash":"80316597d2ff384c8705ab7344553f81d60d0cdf7e69b69bc71d87c569a387ac","created_at":1798595498,"settings":{"admin":true,"metrics_only":false,"class":"interactive","weight":1,"models":null,"max_concurrent_requests":null,"requests_per_minute":null,"tokens_per_minute":null,"tokens_per_day":null,"tokens_per_month":null},"expires_at":null,"old_hash":null,"old_until":0}');
INSERT INTO "keys" VALUES(3,'5b7936c672aafca122b2c12881c1e30d','équipe','{"id":"5b7936c672aafca122b2c12881c1e30d","name":"équipe","hash":"23e3e189b2c2d52ce9e6f2e813db0d226a87ebe7bb5d9e658b340e022c4c6084","created_at":1798595498,"settings":{"admin":false,"metrics_only":false,"class":"bulk","weight":2.5,"models":["demo"],"max_concurrent_requests":8,"requests_per_minute":600,"tokens_per_minute":90000,"tokens_per_day":5000000,"tokens_per_month":100000000},"expires_at":4102444800,"old_hash":"6645f6dfe4ed4e0f2f5a8ff0fd4a8c19b0009284f84569610f2ea56362c3a1c9","old_until":1798595498.9577842}');
INSERT INTO "keys" VALUES(4,'84cf3b560220eed33216ba7eb0764cd5','scraper','{"id":"84cf3b560220eed33216ba7eb0764cd5","name":"scraper","hash":"fd9df0ced14ff5f269860072f9e588cd9b08979874be94f2c19950de7f0a3967","created_at":1798595498,"settings":{"admin":false,"metrics_only":true,"class":"interactive","weight":1,"models":null,"max_concurrent_requests":null,"requests_per_minute":null,"tokens_per_minute":null,"tokens_per_day":null,"tokens_per_month":null},"expires_at":null,"old_hash":null,"old_until":0}');
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('keys',5);
COMMIT;
PRAGMA user_version = 1;
