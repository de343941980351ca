"""Ledger and AsyncLedger, over one implementation of every call."""
