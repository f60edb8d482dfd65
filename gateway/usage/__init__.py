"""The usage ledger, and reports from it."""
