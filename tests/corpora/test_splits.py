from ecpo_ray.corpora.model import Document
from ecpo_ray.corpora.splits import split_documents


def documents(count, split=None, each=1):
    return [Document(f"{split}{n}", "", (), f"{split}{n // each}", split) for n in range(count)]


def sizes(splits):
    return [len(splits.documents[name]) for name in ("train", "dev", "test")]


def test_a_source_without_splits_is_drawn_by_article():
    splits = split_documents(documents(60, each=3), seed=0)
    assert sizes(splits) == [48, 6, 6]
    articles = [{doc.article for doc in members} for members in splits.documents.values()]
    assert sum(map(len, articles)) == 20
    assert split_documents(documents(60, each=3), seed=1).documents != splits.documents


def test_one_native_split_is_drawn_again_and_the_rule_says_so():
    splits = split_documents(documents(4, "dev"), seed=0)
    assert sizes(splits) == [2, 1, 1]
    assert "only a dev split" in splits.rule


def test_native_splits_are_kept():
    native = {name: documents(20, name) for name in ("train", "dev", "test")}
    assert split_documents([doc for docs in native.values() for doc in docs], 0).documents == native


def test_a_missing_test_split_comes_out_of_train():
    splits = split_documents(documents(20, "train") + documents(5, "dev"), seed=0)
    assert sizes(splits) == [18, 5, 2]
    assert {doc.split for doc in splits.documents["test"]} == {"train"}
    assert "test is a tenth of the train articles" in splits.rule


def test_held_out_splits_are_never_used_to_make_up_a_train_split():
    assert sizes(split_documents(documents(5, "dev") + documents(5, "test"), seed=0)) == [0, 5, 5]
