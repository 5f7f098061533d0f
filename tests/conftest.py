import pytest

import tiny


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and tiny.DEVICE.type != "cuda":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """Runs and the reference cache go to the test's folder. Hub downloads stay where they are."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("frictive.training.cpu.keep_freed_memory", lambda: None)  # it would outlast the test
    monkeypatch.setenv("HF_HOME", tiny.HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a two-layer Llama with tied embeddings."""
    return tiny.save(tmp_path_factory.mktemp("llama"), tiny.model("llama", tie_word_embeddings=True))


@pytest.fixture(scope="session")
def friction_file(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("rows") / "friction.jsonl", tiny.friction_rows(13))
