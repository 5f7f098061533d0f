import launch
from frictive.parallel.engine import Engine


def test_replicated_weights_stay_gathered_between_passes_from_the_first_step(llama, friction_file, monkeypatch):
    """ZeRO-3 empties a weight that it frees, and would then have to gather it again."""
    backward = Engine.backward
    sizes = []

    def look_and_backward(engine, loss):
        sizes.append(engine.model.get_input_embeddings().weight.numel())
        backward(engine, loss)

    monkeypatch.setattr(Engine, "backward", look_and_backward)
    launch.train("sft", model=llama, data=friction_file, max_steps=1, batch_size=2, max_tokens=1)
    assert len(sizes) == 2 and all(sizes)
