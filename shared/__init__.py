"""What the front and its workers both know: messages, error codes and settings."""
