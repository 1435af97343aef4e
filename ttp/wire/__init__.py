"""The control plane's transport: generated code, the codec, channels and certificates."""
