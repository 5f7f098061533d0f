"""The built-in sampler, which draws from a `transformers` model in this process."""
