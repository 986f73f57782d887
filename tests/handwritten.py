"""A small data set as a person would write it, which a test can change before saving."""

import json

TEXT = "Orla scouted the depot. Orla raided Brant."


def event(event_id, stage, trigger, *arguments, **more):
    return {
        "event_id": event_id,
        "skeleton_hits": [stage],
        "trigger": {"doc_id": "d1", "span": trigger},
        "arguments": [
            {"role": role, "entity_id": entity, "doc_id": "d1", "span": span}
            for role, entity, span in arguments
        ],
        **more,
    }


def handwritten():
    scouted = event("e1", "PROBE", [5, 12], ("Agent", "orla", [0, 4]))
    raided = event(
        "e2", "EXECUTE", "29-35", ("Agent", "orla", "24-28"), ("Target", "brant", "36-41")
    )
    window = {"intent_id": "raid", "skeleton_id": "raid", "candidate_ids": ["brant", "orla"]}
    return {
        "documents.jsonl": [{"doc_id": "d1", "text": TEXT}, {"doc_id": "d2", "text": "All quiet."}],
        "skeleton.jsonl": [
            {
                "skeleton_id": "raid",
                "intent_id": "raid",
                "steps": [
                    {"step_id": "s1", "etype": "PROBE", "required_roles": ["Agent"]},
                    {"step_id": "s2", "etype": "EXECUTE", "required_roles": ["Agent", "Target"]},
                ],
                "precedence": [["s1", "s2"]],
            }
        ],
        "window_input.jsonl": [
            {"window_id": "w1", "doc_ids": ["d1"], **window},
            {"window_id": "w2", "doc_ids": ["d2"], **window},
        ],
        "traj_pred.jsonl": [
            {"window_id": "w1", "candidate_id": "orla", "events": [scouted, raided]}
        ],
        "window_label.jsonl": [
            {"window_id": "w1", "positive_candidate_ids": ["orla"]},
            {"window_id": "w2", "positive_candidate_ids": ["brant"]},
        ],
    }


def save(folder, files):
    """A list is written as JSON lines, and a string as it is."""
    for name, content in files.items():
        if not isinstance(content, str):
            content = "".join(json.dumps(line) + "\n" for line in content)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content, encoding="utf-8")
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
