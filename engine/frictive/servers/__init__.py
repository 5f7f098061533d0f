"""OpenAI-compatible servers, for teachers and rollouts: addresses, keys and retries."""
