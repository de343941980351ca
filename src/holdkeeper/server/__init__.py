"""The HTTP API: a thin layer over the ledger's calls and reports. `app.py` shows the way that a request takes."""
