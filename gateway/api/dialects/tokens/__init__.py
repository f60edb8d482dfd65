"""The routes that take or give token ids."""
