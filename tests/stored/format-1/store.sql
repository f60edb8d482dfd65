-- As a server wrote it, but that nothing expires before 2100. Never change these files.
PRAGMA journal_mode = WAL;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE batches (
        id TEXT PRIMARY KEY,
        owner TEXT NOT NULL,
        input_file_id TEXT NOT NULL,
        kept_until INTEGER,
        record TEXT NOT NULL
    );
INSERT INTO "batches" VALUES('batch_18f50a2978c94c8e44d09e1f2db1af9a','anonymous','file-18f50a2978243f3f8718b9211958acdc',4102444800,'{"id":"batch_18f50a2978c94c8e44d09e1f2db1af9a","owner":"anonymous","input_file_id":"file-18f50a2978243f3f8718b9211958acdc","endpoint":"/v1/completions","completion_window":"24h","metadata":{"name":"ended"},"created_at":1798354799,"expires_at":4102444800,"results_kept_seconds":2592000,"total":3,"models":["demo"],"default_model":"demo","status":"completed","times":{"in_progress":1798354799,"finalizing":1798354799,"completed":1798354799},"ran_out_of_time":false,"problems":[],"progress":{"unread":[4,350],"unanswered":[],"output":{"file_id":"file-18f50a2978cc772a78ab7657b73b566e","bytes":1068,"rows":2},"errors":{"file_id":"file-18f50a2978cc91646b4d63df8e5b869e","bytes":405,"rows":1},"input_tokens":10,"cached_tokens":0,"output_tokens":8,"reasoning_tokens":0}}');
INSERT INTO "batches" VALUES('batch_18f50a297f1aa06f7cf4c87c9bcdfee4','anonymous','file-18f50a297e817603a902b1bfec13fc71',NULL,'{"id":"batch_18f50a297f1aa06f7cf4c87c9bcdfee4","owner":"anonymous","input_file_id":"file-18f50a297e817603a902b1bfec13fc71","endpoint":"/v1/completions","completion_window":"24h","metadata":{"name":"unfinished"},"created_at":1798354799,"expires_at":4102444800,"results_kept_seconds":2592000,"total":9,"models":["demo"],"default_model":"demo","status":"in_progress","times":{"in_progress":1798354799},"ran_out_of_time":false,"problems":[],"progress":{"unread":[10,990],"unanswered":[[2,109],[4,330],[5,442],[6,554],[7,663],[8,772],[9,881]],"output":{"file_id":"file-18f50a297f1b307d3ae4fc8f1917b94d","bytes":1068,"rows":2},"errors":{"file_id":"file-18f50a297f1b7121a953be4812bd8b29","bytes":0,"rows":0},"input_tokens":10,"cached_tokens":0,"output_tokens":8,"reasoning_tokens":0}}');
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
INSERT INTO "files" VALUES('file-18f50a2978243f3f8718b9211958acdc','anonymous','in.jsonl','batch',1798354799,4102444800,350,3);
INSERT INTO "files" VALUES('file-18f50a2978cc772a78ab7657b73b566e','anonymous','batch_18f50a2978c94c8e44d09e1f2db1af9a_output.jsonl','batch_output',1798354799,4102444800,1068,2);
INSERT INTO "files" VALUES('file-18f50a2978cc91646b4d63df8e5b869e','anonymous','batch_18f50a2978c94c8e44d09e1f2db1af9a_error.jsonl','batch_output',1798354799,4102444800,405,1);
INSERT INTO "files" VALUES('file-18f50a297e817603a902b1bfec13fc71','anonymous','in.jsonl','batch',1798354799,4102444800,990,9);
INSERT INTO "files" VALUES('file-18f50a297f1b307d3ae4fc8f1917b94d','anonymous','batch_18f50a297f1aa06f7cf4c87c9bcdfee4_output.jsonl','batch_output',1798354799,NULL,1068,2);
CREATE INDEX files_by_owner ON files (owner, id);
CREATE INDEX files_by_expiry ON files (expires_at);
CREATE INDEX batches_by_owner ON batches (owner, id);
CREATE INDEX batches_by_end ON batches (kept_until, input_file_id);
COMMIT;
