"""Worker processes, and the sockets and thread that connect them to the queue."""
