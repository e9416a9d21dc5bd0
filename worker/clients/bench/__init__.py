"""`python -m worker bench`: measures latency, and judges it against an envelope."""
