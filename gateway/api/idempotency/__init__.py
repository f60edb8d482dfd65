"""With an `Idempotency-Key`, an answer outlives its connection."""
