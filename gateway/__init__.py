"""The front process: HTTP, the queue and the worker pool. It never loads a model."""
