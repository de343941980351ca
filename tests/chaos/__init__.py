"""The fault simulator: `make chaos`. docs/guarantees.md says what it proves."""
