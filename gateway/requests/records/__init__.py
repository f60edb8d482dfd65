"""Requests that outlast their connection, and their front. Clients read them through cursors."""
