"""Ask the host's policy about open holds, in worker processes, and apply its verdicts."""
