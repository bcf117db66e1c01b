"""Time synchronization: clock offsets and drift, trigger phase and camera latency."""
