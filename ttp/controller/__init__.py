"""The daemon: connects the core's state machine to gRPC streams, the clock and the run directory."""
