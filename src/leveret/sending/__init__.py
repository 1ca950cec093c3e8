"""Getting messages to the broker: encoding, connecting, confirms and calls."""
