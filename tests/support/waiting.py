import time


def wait_until(condition, timeout=30, what=None, interval=0.02):
    """Return the first true value of `condition()`, or fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout} s in vain for {what or condition}.")
        time.sleep(interval)
    return value
