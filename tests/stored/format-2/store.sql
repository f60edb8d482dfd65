-- As a server wrote it, but that nothing expires before 2100. Never change these files.
PRAGMA journal_mode = WAL;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE batches (
        id TEXT PRIMARY KEY,
        owner TEXT NOT NULL,
        input_file_id TEXT NOT NULL,
        kept_until INTEGER,
        record TEXT NOT NULL
    );
INSERT INTO "batches" VALUES('batch_18f697a22662b81f90ba1be16d5a8695','anonymous','file-18f697a225dd8eb466688e83333a4ba7',4102444800,'{"id":"batch_18f697a22662b81f90ba1be16d5a8695","owner":"anonymous","input_file_id":"file-18f697a225dd8eb466688e83333a4ba7","endpoint":"/v1/completions","completion_window":"24h","metadata":{"name":"ended"},"created_at":1798791823,"expires_at":4102444800,"results_kept_seconds":2592000,"total":3,"models":["demo"],"default_model":"demo","status":"completed","times":{"in_progress":1798791823,"finalizing":1798791823,"completed":1798791823},"ran_out_of_time":false,"problems":[],"progress":{"unread":[4,343],"unanswered":[],"output":{"file_id":"file-18f697a22666a178093099ea195f18db","bytes":1068,"rows":2},"errors":{"file_id":"file-18f697a22666b5dac6978d22a6bf94b2","bytes":402,"rows":1},"input_tokens":10,"cached_tokens":0,"output_tokens":8,"reasoning_tokens":0},"order_bytes":0}');
INSERT INTO "batches" VALUES('batch_18f697a22d41484675fe3a13e23db2a6','anonymous','file-18f697a22cdda43b10b76637e4d2facd',NULL,'{"id":"batch_18f697a22d41484675fe3a13e23db2a6","owner":"anonymous","input_file_id":"file-18f697a22cdda43b10b76637e4d2facd","endpoint":"/v1/completions","completion_window":"24h","metadata":{"name":"unfinished"},"created_at":1798791823,"expires_at":4102444800,"results_kept_seconds":2592000,"total":9,"models":["demo"],"default_model":"demo","status":"in_progress","times":{"in_progress":1798791823},"ran_out_of_time":false,"problems":[],"progress":{"unread":[7,96],"unanswered":[[7,2444],[2,406],[5,1628],[8,2852]],"output":{"file_id":"file-18f697a22d42323894993f70a131d807","bytes":1078,"rows":2},"errors":{"file_id":"file-18f697a22d4240c6387d005e2abce7c6","bytes":0,"rows":0},"input_tokens":604,"cached_tokens":288,"output_tokens":8,"reasoning_tokens":0},"order_bytes":144}');
CREATE TABLE files (
        id TEXT PRIMARY KEY,
        owner TEXT NOT NULL,
        name TEXT NOT NULL,
        purpose TEXT NOT NULL,
        created_at INTEGER NOT NULL,
        expires_at INTEGER,
        bytes INTEGER NOT NULL,
        rows INTEGER NOT NULL
    );
INSERT INTO "files" VALUES('file-18f697a225dd8eb466688e83333a4ba7','anonymous','in.jsonl','batch',1798791823,4102444800,343,3);
INSERT INTO "files" VALUES('file-18f697a22666a178093099ea195f18db','anonymous','batch_18f697a22662b81f90ba1be16d5a8695_output.jsonl','batch_output',1798791823,4102444800,1068,2);
INSERT INTO "files" VALUES('file-18f697a22666b5dac6978d22a6bf94b2','anonymous','batch_18f697a22662b81f90ba1be16d5a8695_error.jsonl','batch_output',1798791823,4102444800,402,1);
INSERT INTO "files" VALUES('file-18f697a22cdda43b10b76637e4d2facd','anonymous','in.jsonl','batch',1798791823,4102444800,3668,9);
INSERT INTO "files" VALUES('file-18f697a22d42323894993f70a131d807','anonymous','batch_18f697a22d41484675fe3a13e23db2a6_output.jsonl','batch_output',1798791823,NULL,1078,2);
CREATE INDEX files_by_owner ON files (owner, id);
CREATE INDEX files_by_expiry ON files (expires_at);
CREATE INDEX batches_by_owner ON batches (owner, id);
CREATE INDEX batches_by_end ON batches (kept_until, input_file_id);
COMMIT;
