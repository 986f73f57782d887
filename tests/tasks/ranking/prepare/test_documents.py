import pytest

from ecpo_ray.errors import InputError
from ecpo_ray.tasks.ranking.dataset import load_dataset
from ecpo_ray.tasks.ranking.prepare.documents import Annotations, prepare_documents
from ecpo_ray.tasks.ranking.prepare.preset import Overrides
from tests.handwritten import contents, handwritten, save
from tests.releases import textee_line

DAY2 = "\U0001f600 The Cafe\u0301\r\nGang scouted  Brant.\r\nBrant slept."
DAY10 = "Smith raided Brant, and then they raided Ash. CAFE\u0301 GANG's van fled."


def event(doc_id, etype, trigger, time=None, **arguments):
    line = {"doc_id": doc_id, "type": etype, "trigger": trigger, "arguments": arguments}
    return line | {"time": time}


@pytest.fixture
def files():
    return {
        "in/case/day2.txt": DAY2,
        "in/case/day10.txt": DAY10,
        "stages": [{"Scout": ["PROBE"], "Raid": ["EXECUTE"]}],
        "roles": [{"by": "Agent", "at": "Target"}],
        "skeletons": handwritten()["skeleton.jsonl"],
        "events": [
            event("case/day10.txt", "Raid", {"text": "raided", "start": 6}, by="Smith", at="Brant"),
            event("case/day10.txt", "Raid", {"text": "raided", "start": 34}, by="they", at="Ash"),
            event("case/day10.txt", "Raid", "fled", by="CAFE\u0301 GANG's"),
            event("case/day2.txt", "Scout", "scouted", by="The Caf\xe9 Gang", at="Brant"),
        ],
    }


def prepare(folder, files, out="out", predicted=False):
    save(folder, files)
    overrides = Overrides(folder / "stages", folder / "roles", folder / "skeletons")
    optional = {name: folder / name for name in ("aliases", "labels") if name in files}
    annotations = Annotations(folder / "events", predicted, **optional)
    done = prepare_documents(folder / "in", folder / out, 0, overrides, annotations)
    return done, load_dataset(folder / out)


def triggers(data):
    return {
        candidate: [data.documents[e.trigger.doc_id][e.trigger.start : e.trigger.end] for e in own]
        for candidate, own in data.windows["case.raid"].trajectories.items()
    }


GANG = "The Cafe\u0301 Gang"


def test_the_text_is_kept_exactly_and_the_spans_index_it(tmp_path, files):
    _, data = prepare(tmp_path, files)
    assert data.documents == {"case/day2.txt": DAY2, "case/day10.txt": DAY10}
    scouted = data.windows["case.raid"].trajectories[GANG][0]
    target, agent = (argument.span for argument in scouted.arguments)
    assert DAY2[agent.start : agent.end] == "The Cafe\u0301\r\nGang"
    assert target.start == DAY2.index("Brant")
    assert not data.labels


def test_mentions_are_linked_by_their_words_across_a_folder_in_counting_order(tmp_path, files):
    assert triggers(prepare(tmp_path, files)[1]) == {
        "Ash": ["raided"],
        "Brant": ["scouted", "raided"],
        "Smith": ["raided"],
        GANG: ["scouted", "fled"],
    }


def test_an_argument_is_taken_from_its_triggers_sentence(tmp_path, files):
    files["in/b.txt"] = "Orla, after a very long wait indeed, raided. Orla left."
    files["events"] = [event("b.txt", "Raid", "raided", by="Orla")]
    [raid] = prepare(tmp_path, files)[1].windows["b.txt.raid"].trajectories["Orla"]
    assert raid.arguments[0].span.start == 0


def test_times_order_a_trajectory(tmp_path, files):
    files["events"][2]["time"], files["events"][3]["time"] = "2024-01-01", "2 Feb 2024"
    assert triggers(prepare(tmp_path, files)[1])[GANG] == ["fled", "scouted"]


def test_aliases_join_split_and_remove_candidates(tmp_path, files):
    files["aliases"] = [
        {"name": "Gang", "aliases": ["caf\xe9 gang", "smith"]},
        {"name": "Gang", "aliases": ["they"], "doc_ids": ["case/day10.txt"]},
        {"name": " Jo  Brant", "aliases": ["Brant"], "doc_ids": ["case/day2.txt"]},
        {"name": None, "aliases": ["Ash"]},
        {"name": "Unheard of"},
    ]
    done, data = prepare(tmp_path, files)
    assert triggers(data) == {
        "Brant": ["raided"],
        "Gang": ["scouted", "raided", "raided", "fled"],
        "Jo Brant": ["scouted"],
    }
    assert done.warnings == ("1 of the alias lines, such as line 5, match no argument",)


def test_labels_go_by_any_name_and_change_no_other_file(tmp_path, files):
    files["aliases"] = [{"name": "Gang", "aliases": ["caf\xe9 gang"]}]
    prepare(tmp_path, files, out="without")
    files["labels"] = [{"window_id": "case.raid", "positive_candidate_ids": [GANG, "the ash"]}]
    assert prepare(tmp_path, files)[1].labels == {"case.raid": {"Gang", "Ash"}}
    without, labelled = contents(tmp_path / "without"), contents(tmp_path / "out")
    changed = {name for name in labelled if labelled[name] != without.get(name)}
    assert changed == {"window_label.jsonl", "dataset.json"}


def test_an_extractors_lines_serve_as_events(tmp_path, files):
    raid = ("Raid", "raided", {"by": "Smith", "at": "Brant"})
    files["events"] = [
        textee_line("case/day10.txt", "Smith raided Brant ,", raid),
        textee_line("case/day2.txt", "Brant slept ."),
    ]
    _, data = prepare(tmp_path, files, predicted=True)
    assert triggers(data) == {"Brant": ["raided"], "Smith": ["raided"]}
    assert "extractor's predictions on your documents" in data.provenance


def test_folders_named_for_splits_are_splits(tmp_path, files):
    names = {"train/a.txt": "a.txt", "Valid/b/1.md": "b/1.md", "test/c.TXT": "c.TXT"}
    files = {name: content for name, content in files.items() if not name.startswith("in/")}
    files |= {f"in/{path}": f"Orla raided {path}" for path in names}
    files |= {"in/.hidden.txt": "x", "in/blank.txt": " \n", "in/scan.pdf": "x"}
    files["events"] = [event(doc_id, "Raid", "raided", by="Orla") for doc_id in names.values()]
    done, data = prepare(tmp_path, files)
    assert data.splits == {"train": ("a.txt.raid",), "dev": ("b.raid",), "test": ("c.TXT.raid",)}
    assert list(done.notes.values()) == [1, 1]


def test_copies_of_a_text_share_a_split(tmp_path, files):
    files |= {f"in/{n}.txt": f"Orla raided {n % 3}" + "\n" * n for n in range(12)}
    files["events"] = [event(f"{n}.txt", "Raid", "raided", by="Orla") for n in range(12)]
    for members in prepare(tmp_path, files)[1].splits.values():
        texts = {int(window_id.partition(".")[0]) % 3 for window_id in members}
        assert len(members) == 4 * len(texts)


def test_types_and_roles_that_the_maps_lack_are_named(tmp_path, files):
    files["events"].append(event("case/day2.txt", "Nap", "slept", who="Brant"))
    types, roles = prepare(tmp_path, files)[0].warnings
    assert "stage map lacks 'Nap'" in types
    assert "role map lacks 'who'" in roles


FLED = event("case/day10.txt", "Raid", "fled", by="Smith")
LABEL = {"window_id": "case.raid", "positive_candidate_ids": ["Smith"]}


@pytest.mark.parametrize(
    ("name", "lines", "words"),
    [
        ("events", [FLED | {"doc_id": "day10.txt"}], "did you mean 'case/day10.txt'"),
        ("events", [FLED | {"trigger": "raided"}], "field trigger: .* starts at 6 and 34; choose"),
        ("events", [FLED | {"trigger": {"text": "fled", "start": 3}}], "starts at 63"),
        ("events", [FLED | {"trigger": " "}], "does not have the words"),
        ("events", [FLED | {"arguments": {"by": "Smit"}}], "arguments.by: .* the words 'Smit'"),
        ("events", [FLED | {"args": {}}], "field args: there is no such field"),
        ("events", [FLED, FLED], "line 2: this event is already on line 1"),
        ("events", [FLED | {"time": 1}, FLED | {"time": "2024-01-01"}], "use one kind"),
        ("events", [FLED | {"arguments": {"who": "Smith"}}], "nobody to rank; the role map lacks"),
        ("aliases", [{"name": "A", "aliases": ["x"]}, {"name": "X"}], "line 1 already gives 'X'"),
        ("aliases", [{"name": "A", "doc_ids": ["day2"]}], r"doc_ids\[0\]: there is no document"),
        ("aliases", [{"name": "A", "doc_id": "day2"}], "field doc_id: there is no such field"),
        ("labels", [LABEL | {"window_id": "case"}], "did you mean 'case.raid'"),
        ("labels", [], "no labels here"),
        ("labels", [LABEL, LABEL], "line 2, field window_id: .* earlier line"),
        ("labels", [LABEL | {"positive_candidate_ids": ["Zed"]}], "'Zed' is not on this window"),
        ("in/dev/case/x.txt", "Text.", "another split has a 'case' too"),
        ("in/ a.txt", "Text.", "starts with a space"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(tmp_path, files, name, lines, words):
    with pytest.raises(InputError, match=words):
        prepare(tmp_path, files | {name: lines})
    assert not (tmp_path / "out").exists()


def test_the_data_set_may_not_lie_among_the_texts(tmp_path, files):
    with pytest.raises(InputError, match="name one outside SOURCE"):
        prepare(tmp_path, files, out="in/data")
