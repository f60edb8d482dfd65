"""One request's jobs and their events, and the records of requests that outlast a connection."""
