from contextlib import nullcontext

import pytest

import frictive.models.bitsandbytes_import  # noqa: F401  (PEFT would import it with a download)
import shortcuts
import simulated_gpu
import tiny

collect_ignore = [] if tiny.DEVICE.type == "cuda" else ["cuda"]  # `make test-cuda` runs them


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (tiny.DEVICE.type != "cuda" or simulated_gpu.installed()):
        pytest.skip("needs a real GPU")
    if item.get_closest_marker("simulated") and not simulated_gpu.installed():
        pytest.skip("needs the simulated GPU")
    if item.get_closest_marker("compiles") and simulated_gpu.installed():
        pytest.skip("the simulated GPU runs nothing that is compiled")


@pytest.fixture(scope="module", autouse=True)
def cheap_garbage_collection():
    shortcuts.freeze_live_objects()


@pytest.fixture(autouse=True)
def drawing_on_request(request):
    with nullcontext() if request.node.get_closest_marker("draws") else shortcuts.figures_not_drawn():
        yield


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """Runs and the reference cache go to the test's folder. Hub downloads stay where they are."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("frictive.allocator.keep_freed_memory", lambda: None)  # it would outlast the test
    monkeypatch.setattr("frictive.user_code.plugins._imported", {})  # or an edit would unload an earlier test's imports
    monkeypatch.setattr("frictive.data.recent._prepared", [])
    monkeypatch.setattr("frictive.trainer.probing._scorers", {})
    monkeypatch.setenv("HF_HOME", tiny.HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a two-layer Llama with tied embeddings."""
    return tiny.save(tmp_path_factory.mktemp("llama"), tiny.model("llama", tie_word_embeddings=True))


@pytest.fixture(scope="session")
def friction_file(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("rows") / "friction.jsonl", tiny.friction_rows(13))
