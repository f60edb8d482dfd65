"""Splits a chat's answer into reasoning, content and tool calls, as it streams."""
