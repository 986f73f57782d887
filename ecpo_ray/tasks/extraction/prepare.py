"""`ecpo prepare --task extraction`: a corpus as windows and schemas, alone or in a mix."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from ecpo_ray.corpora import textee
from ecpo_ray.corpora.formats import read_corpus
from ecpo_ray.corpora.model import Corpus, Document
from ecpo_ray.corpora.splits import split_by_lists, split_documents
from ecpo_ray.corpora.textee_lines import read_lines
from ecpo_ray.corpora.tokens import text_mark
from ecpo_ray.data_folders import SPLITS, Preparation, require_replaceable
from ecpo_ray.errors import InputError
from ecpo_ray.tasks.extraction.dataset import Manifest, Source, load_dataset, write_dataset
from ecpo_ray.tasks.extraction.knowledge import text_marks
from ecpo_ray.tasks.extraction.lines import window_of
from ecpo_ray.tasks.extraction.schemas import SchemaRecord, schemas_of
from ecpo_ray.tasks.extraction.segments import MAX_TOKENS, segments, whole_window
from ecpo_ray.tasks.extraction.window import Window

LEAKED = "train windows left out because the mix holds their text out"
RENAMED = "windows whose ids another corpus has, and so begin with their corpus's name"

_NAMED_BY_THEIR_FOLDER = ("standoff", "textee")

Windows = dict[str, list[Window]]
"""By split."""


@dataclass(frozen=True)
class Options:
    seed: int = 0
    lists: Path | None = None
    max_tokens: int | None = None
    """Without it, TextEE's lines stay as they are."""
    name: str | None = None
    mix: Sequence[Path] = ()
    borrow_schemas: Sequence[Path] = ()


def prepare_extraction(format_name: str, source: Path, out: Path, options: Options) -> Preparation:
    require_replaceable(out)
    if options.name is not None and not options.name.strip():
        raise InputError("--name is empty; give a word, or leave it out")
    folder = source.resolve() if source.is_dir() else source.resolve().parent
    name = options.name or (folder.name if format_name in _NAMED_BY_THEIR_FOLDER else "")
    notes = Counter[str]()
    if format_name == "textee":
        corpus, by_document = _textee(source, name, options.max_tokens, notes)
    else:
        corpus = read_corpus(format_name, source)
        name, limit = name or corpus.name, options.max_tokens or MAX_TOKENS
        by_document = {
            doc.doc_id: segments(whole_window(doc, name, notes), limit, notes)
            for doc in corpus.documents
        }
    if options.lists is None:
        splits = split_documents(corpus.documents, options.seed)
    else:
        splits = split_by_lists(corpus.documents, options.lists)
    windows = {
        split: [window for doc in splits.documents[split] for window in by_document[doc.doc_id]]
        for split in SPLITS
    }
    schemas = schemas_of(window for own in by_document.values() for window in own)
    if not schemas:
        raise InputError("no document here has an event; name a labelled corpus", source)

    sources = [Source(name=name, credit=corpus.credit, splits=splits.rule)]
    for path in (*options.mix, *options.borrow_schemas):
        other = load_dataset(path)
        schemas = _joined(schemas, other.schemas, other.manifest.corpora, sources, path)
        if path in options.mix:
            sources += other.manifest.corpora
            _add(windows, other.splits, notes)
    if options.mix:
        _drop_leaks(windows, notes)
    write_dataset(out, Manifest(corpora=sources), schemas, windows)
    counts = Counter({"documents": len(corpus.documents), **corpus.notes}) + notes
    return Preparation(name, corpus.credit, splits.rule, counts)


def _textee(
    source: Path, name: str, limit: int | None, notes: Counter[str]
) -> tuple[Corpus, dict[str, list[Window]]]:
    """A line is a window already, and keeps its ids and tokens."""
    by_document: dict[str, list[Window]] = defaultdict(list)
    documents: dict[str, Document] = {}
    ids = set()
    for line in read_lines(source):
        window = window_of(line, name)
        new = Document(window.doc_id, "", (), window.doc_id, line.split)
        if (first := documents.setdefault(window.doc_id, new)) != new:
            raise line.error("doc_id", f"this is also in {first.split}; keep it in one split")
        if window.id in ids:
            raise line.error("wnd_id", "an earlier line has this id; keep one of them")
        ids.add(window.id)
        if limit is not None and len(window.tokens) > limit:
            by_document[window.doc_id] += segments(window, limit, notes)
        else:
            by_document[window.doc_id].append(window)
    return Corpus(name, textee.CREDIT, tuple(documents.values())), by_document


def _joined(
    schemas: list[SchemaRecord],
    more: Iterable[SchemaRecord],
    theirs: Iterable[Source],
    ours: Iterable[Source],
    path: Path,
) -> list[SchemaRecord]:
    """A corpus with windows has its own schemas, in place of any that were borrowed from it."""
    labelled, new = {source.name for source in ours}, {source.name for source in theirs}
    if twice := labelled & new:
        problem = f"a corpus named {min(twice)!r} is already in the mix"
        raise InputError(f"{problem}; leave one out, or prepare it with another --name", path)
    kept = [schema for schema in schemas if schema.corpus not in new]
    known = {schema.corpus for schema in kept}
    return kept + [schema for schema in more if schema.corpus not in known]


def _add(windows: Windows, more: Mapping[str, Sequence[Window]], notes: Counter[str]) -> None:
    taken = {name for own in windows.values() for w in own for name in (w.doc_id, w.id)}
    clashing = {w.doc_id for own in more.values() for w in own if {w.doc_id, w.id} & taken}
    for split, own in more.items():
        for w in own:
            prefix = f"{w.corpus}/" if w.doc_id in clashing else ""
            notes[RENAMED] += bool(prefix)
            windows[split].append(replace(w, doc_id=prefix + w.doc_id, wnd_id=prefix + w.wnd_id))


def _drop_leaks(windows: Windows, notes: Counter[str]) -> None:
    """GENIA 2011 and 2013 share articles. A text counts as held out by a window or as a whole."""
    hidden = text_marks([*windows["dev"], *windows["test"]])
    documents = groupby(windows["train"], lambda window: (window.corpus, window.doc_id))
    kept = [
        window
        for own in (list(own) for _, own in documents)
        if text_mark("".join(window.text.text for window in own)) not in hidden
        for window in own
        if text_mark(window.text.text) not in hidden
    ]
    notes[LEAKED] += len(windows["train"]) - len(kept)
    windows["train"] = kept
