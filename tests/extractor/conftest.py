from types import SimpleNamespace

import pytest

from tests.extractor.newsroom import release, save_encoder
from tests.reports.studies import ecpo


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return release(tmp_path_factory.mktemp("casie"))


@pytest.fixture(scope="session")
def train(tmp_path_factory, source):
    """Runs `ecpo extractor`, briefly unless told otherwise."""
    encoder = save_encoder(tmp_path_factory.mktemp("encoder"))
    keys = [f"model={encoder}", "segment_tokens=64", "batch_tokens=128", "lr=1e-3", "epochs=1"]

    def train(out, *words, on=source, status=0):
        brief = [*keys, "dtype=float32", "folds=2"]
        return ecpo("extractor", "casie", on, "--out", out, *brief, *words, status=status)

    return train


@pytest.fixture(scope="session")
def trained(tmp_path_factory, source, train):
    """Two models that have learnt the articles, and the data set that they make."""
    folder = tmp_path_factory.mktemp("trained")
    extractor, reader, data = folder / "extractor", folder / "reader", folder / "data"
    printed = train(extractor, "epochs=8")
    train(reader, "epochs=8", "folds=0", "training_seed=1")
    ecpo(
        "prepare", "casie", source, "--out", data, "--extractor", extractor, "--verifier-c", reader
    )
    return SimpleNamespace(extractor=extractor, reader=reader, data=data, printed=printed)
