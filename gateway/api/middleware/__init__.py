"""What a request passes through before its route."""
