"""Invented documents in the layouts of the public corpora."""

from tests.handwritten import save


def casie_article(text, *events, link=None):
    """An event is (subtype, trigger, {role: words}); the words are found after the last event."""

    def span(words, after):
        start = text.index(words, after)
        return {"startOffset": start, "endOffset": start + len(words), "text": words}

    records, after = [], 0
    for subtype, trigger, arguments in events:
        record = {"subtype": subtype, "nugget": span(trigger, after)}
        if arguments:
            record["argument"] = [
                {**span(words, after), "role": {"type": role}} for role, words in arguments.items()
            ]
        records.append(record)
        after = text.index(".", record["nugget"]["endOffset"])
    return {
        "content": text,
        "cyberevent": {"hopper": [{"events": records}]},
        "info": {"link": link},
    }


def casie_release(folder, size=20):
    """In each article one gang attacks twice, and nothing else makes a chain."""
    articles = {
        f"data/annotation/{n}.json": [
            casie_article(
                f"Gang {n} robbed Ash Bank. Later Gang {n} extorted Elm Clinic. They tricked us.",
                ("Databreach", "robbed", {"Attacker": f"Gang {n}", "Victim": "Ash Bank"}),
                ("Ransom", "extorted", {"Attacker": f"Gang {n}", "Victim": "Elm Clinic"}),
                ("Phishing", "tricked", {"Attacker": "They"}),
            )
        ]
        for n in range(size)
    }
    return save(folder, articles)


def rams_record(key, url, sentences, trigger, etype, **arguments):
    tokens = " ".join(sentences).split()

    def span(words):
        first = tokens.index(words.split()[0])
        return [first, first + len(words.split()) - 1]

    return {
        "doc_key": key,
        "source_url": url,
        "sentences": [sentence.split() for sentence in sentences],
        "evt_triggers": [[*span(trigger), [[etype, 1.0]]]],
        "gold_evt_links": [
            [span(trigger), span(words), f"evt001arg0{n}{role}"]
            for n, (role, words) in enumerate(arguments.items(), start=1)
        ],
    }


def wikievents_article(doc_id="w1"):
    return {
        "doc_id": doc_id,
        "text": "Raid on TarnseyMara Voss  bombed the pier. She fled.",
        "tokens": "Raid on Tarnsey Mara Voss bombed the pier . She fled .".split(" "),  # noqa: SIM905
        "entity_mentions": [
            {"id": "T1", "start": 3, "end": 5},
            {"id": "T2", "start": 7, "end": 8},
            {"id": "T3", "start": 9, "end": 10},
        ],
        "event_mentions": [
            {
                "event_type": "Conflict.Attack.DetonateExplode",
                "trigger": {"start": 5, "end": 6},
                "arguments": [
                    {"entity_id": "T1", "role": "Attacker"},
                    {"entity_id": "T2", "role": "Target"},
                ],
            },
            {
                "event_type": "Movement.Transportation.Unspecified",
                "trigger": {"start": 10, "end": 11},
                "arguments": [{"entity_id": "T3", "role": "Transporter"}],
            },
        ],
    }


def maven_article(doc_id):
    text = f"Norland massed troops. Norland stormed the old fort. The assault ended in {doc_id}."

    def offset(words, after=0):
        start = text.index(words, after)
        return [start, start + len(words)]

    def triggers(*words):
        return [{"trigger_word": word, "offset": offset(word)} for word in words]

    norland = [{"entity_id": "N"}]
    fort = [{"content": "the old fort", "offset": offset("the old fort")}]
    return {
        "id": doc_id,
        "document": text,
        "events": [
            {
                "type": "Come_together",
                "mention": triggers("massed"),
                "argument": {"Agent": norland},
            },
            {
                "type": "Attack",
                "mention": triggers("assault", "stormed"),
                "argument": {"Agent": norland, "Patient": fort, "Location": []},
            },
        ],
        "entities": [
            {
                "id": "N",
                "mention": [{"mention": "Norland", "offset": offset("Norland", n)} for n in (0, 1)],
            }
        ],
    }


def maven_release(folder):
    unlabelled = {"id": "hidden", "document": "Nothing is known.", "event_mentions": []}
    files = {
        "train.jsonl": [maven_article(f"t{n}") for n in range(10)],
        "valid.jsonl": [maven_article("v0")],
        "test.jsonl": [unlabelled],
    }
    return save(folder, files)


def spelled(document):
    """Each event as (type, trigger, {role: words}), read back from the text."""
    text = document.text
    return [
        (
            event.etype,
            event.trigger.of(text),
            {p.role: p.mention.of(text) for p in event.participants},
        )
        for event in document.events
    ]


def textee_line(doc_id, text, *events, **more):
    """`text` is split at spaces. An event is (type, trigger, {role: words}); `x#2` is the 2nd x."""
    tokens = text.split(" ")

    def span(words):
        words, _, nth = words.partition("#")
        size = len(words.split())
        starts = [i for i in range(len(tokens)) if tokens[i : i + size] == words.split()]
        start = starts[int(nth or 1) - 1]
        return {"start": start, "end": start + size, "text": words}

    mentions = [
        {
            "event_type": etype,
            "trigger": span(trigger),
            "arguments": [{"role": role, **span(words)} for role, words in arguments.items()],
        }
        for etype, trigger, arguments in events
    ]
    return {"doc_id": doc_id, "tokens": tokens, "event_mentions": mentions, **more}


def maven_ere_article(doc_id):
    """The text of `maven_article`, and its events."""
    sentences = ["Norland massed troops.", "Norland stormed the old fort."]
    sentences.append(f"The assault ended in {doc_id}.")
    attack = [{"sent_id": 2, "offset": [1, 2]}, {"sent_id": 1, "offset": [1, 2]}]
    return {
        "id": doc_id,
        "tokens": [sentence.replace(".", " .").split() for sentence in sentences],
        "events": [
            {"type": "Come_together", "mention": [{"sent_id": 0, "offset": [1, 2]}]},
            {"type": "Attack", "mention": attack},
        ],
    }
