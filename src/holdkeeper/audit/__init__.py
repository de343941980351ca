"""The hash chain: its records, and sealing, reading, verifying and relaying them."""
