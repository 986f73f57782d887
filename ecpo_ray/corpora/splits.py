"""Give every document a split, so that no article is in two."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

from ecpo_ray.corpora.model import Document
from ecpo_ray.data_folders import SPLITS
from ecpo_ray.errors import InputError
from ecpo_ray.files import read_ids

HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class Splits:
    documents: dict[str, list[Document]]
    rule: str
    """How they were made, in words for the user."""


def split_documents(documents: Sequence[Document], seed: int) -> Splits:
    """Native splits where there are at least two, and otherwise a seeded draw of articles."""
    native = [split for split in SPLITS if any(doc.split == split for doc in documents)]
    if len(native) < 2:
        has = f"only a {native[0]} split" if native else "no splits"
        rule = f"the source has {has}, so articles were drawn 80/10/10 with seed {seed}"
        return Splits(_draw(documents, ("dev", "test"), seed, at_least=1), rule)

    kept = {split: [doc for doc in documents if doc.split == split] for split in SPLITS}
    rule = f"the source's own {', '.join(native)}"
    if unnamed := [doc for doc in documents if doc.split is None]:
        kept["train"] += unnamed
        rule += f"; {len(unnamed)} documents from files named for no split joined train"
    missing = [split for split in ("dev", "test") if split not in native]
    drawn = _draw(kept["train"], missing, seed, at_least=0)
    for split in missing:
        if drawn[split]:
            rule += f"; {split} is a tenth of the train articles, drawn with seed {seed}"
    return Splits(kept | drawn, rule)


def split_by_lists(documents: Sequence[Document], folder: Path) -> Splits:
    """TextEE's lists name documents or articles. They replace the source's own splits."""
    homes: dict[str, str] = {}
    for split in SPLITS:
        path = folder / f"{split}.txt"
        for line, word in read_ids(path):
            name = word.removesuffix(".txt")
            if homes.setdefault(name, split) != split:
                problem = f"{name!r} is also listed for {homes[name]}; keep it in one split"
                raise InputError(problem, path, line)
    listed = {
        split: [d for d in documents if homes.get(d.doc_id, homes.get(d.article)) == split]
        for split in SPLITS
    }
    if not (count := sum(map(len, listed.values()))):
        like = documents[0].doc_id if documents else ""
        raise InputError(
            f"these lists name no document; the source's ids are like {like!r}", folder
        )
    rule = f"by lists, which name {count:,} of the {len(documents):,} documents"
    if absent := homes.keys() - {name for d in documents for name in (d.doc_id, d.article)}:
        rule += f" and {len(absent):,} that are not there"
    return Splits(listed, rule)


def _draw(
    documents: Sequence[Document], held_out: Sequence[str], seed: int, at_least: int
) -> dict[str, list[Document]]:
    articles = sorted({document.article for document in documents})
    Random(f"{seed}/splits").shuffle(articles)
    size = max(at_least, round(HELD_OUT_SHARE * len(articles))) if len(articles) >= 3 else 0
    places = [split for split in held_out for _ in range(size)]
    split_of = dict(zip(articles, places, strict=False))
    return {
        split: [doc for doc in documents if split_of.get(doc.article, "train") == split]
        for split in ("train", *held_out)
    }
