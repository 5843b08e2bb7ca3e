"""Generation. A model gives a `Stepper` over a KV cache; the searches know nothing else of it."""
