"""`ecpo prepare` for the ranking task: read, split, group, build and write."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

from ecpo_ray.corpora.formats import read_corpus
from ecpo_ray.corpora.model import Document
from ecpo_ray.errors import InputError
from ecpo_ray.tasks.ranking.layout import SPLITS
from ecpo_ray.tasks.ranking.manifest import Manifest
from ecpo_ray.tasks.ranking.prepare.maps import AGENT, TARGET, Maps
from ecpo_ray.tasks.ranking.prepare.noise import Noise
from ecpo_ray.tasks.ranking.prepare.preset import Overrides, load_preset
from ecpo_ray.tasks.ranking.prepare.splits import Splits, split_documents
from ecpo_ray.tasks.ranking.prepare.windows import DocumentGroup, build_windows
from ecpo_ray.tasks.ranking.prepare.writer import require_replaceable, write_dataset
from ecpo_ray.tasks.ranking.window import Skeleton

UNMAPPED_TYPE = "events staged by the fallback, since the stage map lacks their type"
UNMAPPED_ROLE = "arguments made Context, since the role map lacks their role"
UNLINKED = "Agents and Targets left off the rosters for being pronouns"
UNUSED = "documents left out for being in no window"

# A RAMS article has about two events: too few candidates to rank.
_DOCUMENTS_A_WINDOW = {"rams": 3}


@dataclass(frozen=True)
class Preparation:
    """What became of the source. The data set itself tells the rest."""

    corpus: str
    credit: str
    documents: int
    events: int
    split_rule: str
    empty_splits: tuple[str, ...]
    notes: Mapping[str, int]
    """What was repaired or dropped, and how often."""


def prepare_ranking(
    format_name: str, source: Path, out: Path, seed: int, noise: Noise, overrides: Overrides
) -> Preparation:
    require_replaceable(out)
    corpus = read_corpus(format_name, source)
    maps, skeletons = load_preset(format_name, corpus.name, overrides)
    splits = split_documents(corpus.documents, seed)
    size = _DOCUMENTS_A_WINDOW.get(format_name, 1)
    windows, dropped = build_windows(
        list(_groups(splits, skeletons, size, seed)), maps, noise, seed
    )
    if not windows:
        causes = " and ".join(f"{count} {cause}" for cause, count in dropped.items())
        raise InputError(
            f"no window is left, with {causes}; give more documents, or --skeletons that occur",
            source,
        )
    manifest = Manifest(
        source=corpus.name,
        credit=corpus.credit,
        events="gold" if noise.silent else "noisy-gold",
        seed=seed,
        settings={"splits": splits.rule, "documents_a_window": size, "noise": noise.model_dump()},
    )
    write_dataset(out, windows, maps, manifest)

    filled = {item.group.split for item in windows}
    used = {doc_id for item in windows for doc_id in item.window.doc_lengths}
    unused = Counter({UNUSED: len(corpus.documents) - len(used)})
    return Preparation(
        corpus.name,
        corpus.credit,
        documents=len(corpus.documents),
        events=sum(len(document.events) for document in corpus.documents),
        split_rule=splits.rule,
        empty_splits=tuple(split for split in SPLITS if split not in filled),
        notes=Counter(corpus.notes) + _mapping_notes(corpus.documents, maps) + dropped + unused,
    )


def _groups(
    splits: Splits, skeletons: tuple[Skeleton, ...], size: int, seed: int
) -> Iterator[DocumentGroup]:
    """Grouped within a split, and blind to the events."""
    for split, documents in splits.documents.items():
        if size > 1:
            documents = Random(f"{seed}/groups/{split}").sample(documents, len(documents))
        for first in range(0, len(documents), size):
            members = tuple(documents[first : first + size])
            group_id = members[0].doc_id if size == 1 else f"{split}{first // size:04}"
            yield DocumentGroup(group_id, split, members, skeletons)


def _mapping_notes(documents: Sequence[Document], maps: Maps) -> Counter[str]:
    notes = Counter[str]()
    for event in (event for document in documents for event in document.events):
        notes[UNMAPPED_TYPE] += maps.mapped_stages(event.etype) is None
        for participant in event.participants:
            role = maps.mapped_role(event.etype, participant.role)
            notes[UNMAPPED_ROLE] += role is None
            notes[UNLINKED] += role in (AGENT, TARGET) and participant.entity is None
    return notes
