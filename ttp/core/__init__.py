"""Every decision, as pure code: events in, commands out."""
