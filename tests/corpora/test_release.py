from pathlib import Path

import pytest

from ecpo_ray.corpora.formats import SAME_TEXT, read_corpus
from ecpo_ray.corpora.release import native_split, split_files
from ecpo_ray.errors import InputError
from tests.handwritten import save
from tests.releases import maven_article


@pytest.mark.parametrize(
    ("name", "split"),
    [("valid.jsonl", "dev"), ("rams_Test.jsonlines.gz", "test"), ("latest.jsonl", None)],
)
def test_a_files_name_gives_its_split(name, split):
    assert native_split(Path(name)) == split


def test_the_data_is_found_below_the_release_folder_and_namesakes_are_not(tmp_path):
    data = ["v1/data/dev.jsonl", "v1/data/train.jsonl"]
    others = ["v1/data/coref/dev.jsonlines", "v1/data/train_info.jsonl", "v1/roles.json"]
    save(tmp_path, dict.fromkeys([*data, *others, ".cache/dev.jsonl"], ""))
    assert split_files(tmp_path) == [tmp_path / name for name in data]


def test_a_folder_with_two_releases_or_none_is_refused(tmp_path):
    with pytest.raises(InputError, match="no train, dev or test file"):
        split_files(tmp_path)
    with pytest.raises(InputError, match="name one"):
        split_files(save(tmp_path, {"a/dev.jsonl": "", "b/dev.jsonl": ""}))


def test_a_text_that_is_in_two_splits_stays_in_the_held_out_one(tmp_path):
    article = maven_article("a")
    save(tmp_path, {"train.jsonl": [article], "valid.jsonl": [article | {"id": "b"}]})
    corpus = read_corpus("maven-arg", tmp_path)
    assert [(doc.doc_id, doc.split) for doc in corpus.documents] == [("b", "dev")]
    assert corpus.notes[SAME_TEXT] == 1


def test_two_documents_may_not_have_one_id(tmp_path):
    save(tmp_path, {"train.jsonl": [maven_article("a")] * 2})
    with pytest.raises(InputError, match="2 documents have the id 'a'"):
        read_corpus("maven-arg", tmp_path)
