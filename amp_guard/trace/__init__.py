"""The op tracer: which op made a non-finite value, and which ops passed it on."""
