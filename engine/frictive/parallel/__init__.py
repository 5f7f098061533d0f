"""A model on DeepSpeed: the engine, its configuration, sharding and the memory plan."""
