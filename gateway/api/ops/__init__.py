"""The routes for operators: health, metrics, status, restart, OpenAPI and the page."""
