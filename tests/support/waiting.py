import time


def wait_until(condition, timeout=30, what=None, interval=0.02):
    """Return the first true value of `condition()`, or fail after `timeout` seconds."""
    started = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - started) > timeout:
            raise AssertionError(f"Waited {timeout} s in vain for {what or condition}.")
        # A look often costs a new connection, so a long wait looks less often.
        time.sleep(max(interval, min(waited / 5, 0.25)))
    return value
