"""The node launcher: starts ranks and spares, keeps their logs, and tells the controller when one ends."""
