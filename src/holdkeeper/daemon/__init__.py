"""The daemon: thin loops round a tick, a seal, the relay and each policy; its logs and metrics."""
