import json
import socket
import threading
import time

import pytest

from ecpo_ray.assistant import server as client
from ecpo_ray.assistant.asking import Assistant
from ecpo_ray.assistant.questions import Question, Reply
from ecpo_ray.assistant.settings import AssistantSettings
from ecpo_ray.cli.assistants import open_assistant
from ecpo_ray.errors import InputError, RunError
from tests.assistant.mock_server import completion, serving

KEY = "sk-a-secret-of-the-test"
SCHEMA = {
    "type": "object",
    "properties": {"word": {"enum": ["yes", "no"]}},
    "required": ["word"],
    "additionalProperties": False,
}


@pytest.fixture
def ask(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE", 0.001)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    def ask(url, *texts, **changes):
        settings = AssistantSettings(**{"model": "m", "server": url, **changes})
        return Assistant(settings, tmp_path / "replies.jsonl")(list(map(Question, texts)))

    return ask


def in_turn(*replies):
    waiting = list(replies)
    return lambda _: waiting.pop(0)


def echo(request):
    return completion(request["messages"][0]["content"].upper())


def test_replies_keep_their_order_and_each_question_is_asked_once(ask):
    with serving(echo) as server:
        assert [reply.text for reply in ask(server.url, *"abcab")] == list("ABCAB")
        assert [reply.text for reply in ask(server.url, *"cd")] == list("CD")
        assert len(server.requests) == 4
        ask(server.url, "a", model="another")
        assert len(server.requests) == 5


def test_a_429_is_retried_no_sooner_than_the_server_says(ask):
    with serving(in_turn((429, "slow down", {"Retry-After": 0.3}), completion("ok"))) as server:
        assert ask(server.url, "a") == [Reply("ok")]
    assert server.times[1] - server.times[0] >= 0.3


@pytest.mark.parametrize(
    "fault",
    [
        (503, "busy", {"Retry-After": "Wed, 21 Oct 2026 07:28:00 GMT"}),
        (200, '{"choices": [{"mess', {}),
        (200, '{"choices": [{"mess', {"Content-Length": 500}),
        (200, '{"choices": []}', {}),
    ],
)
def test_a_passing_fault_is_retried_and_a_lasting_one_is_a_failure_that_is_not_kept(ask, fault):
    with serving(in_turn(fault, fault, fault, completion("ok"))) as server:
        (reply,) = ask(server.url, "a", retries=1)
        assert (reply.text, bool(reply.failure), len(server.requests)) == ("", True, 2)
        assert ask(server.url, "a", retries=1) == [Reply("ok")]


def test_a_server_that_hangs_is_given_up_on(ask):
    released = threading.Event()
    with serving(lambda _: released.wait() and completion("late")) as server:
        assert ask(server.url, "a", timeout=0.1, retries=1) == [Reply(failure="no reply in 0.1 s")]
        released.set()


def test_a_reply_at_the_token_limit_says_so(ask):
    with serving(in_turn(completion('{"a', "length"), completion(None))) as server:
        assert ask(server.url, *"ab", concurrency=1) == [Reply('{"a', cut_off=True), Reply("")]


def test_requests_keep_to_the_rate(ask):
    with serving(echo) as server:
        start = time.monotonic()
        ask(server.url, *"abcde", requests_per_minute=600)
    assert max(server.times) - start >= 4 * 0.1


def test_a_stopped_run_goes_on_even_from_a_torn_line(ask, tmp_path):
    with serving(in_turn(completion("A"), (401, "no", {}))) as server, pytest.raises(InputError):
        ask(server.url, *"abc", concurrency=1)
    with (tmp_path / "replies.jsonl").open("a") as file:
        file.write('{"key": "tor')
    with serving(echo) as server:
        for _ in range(2):
            assert [reply.text for reply in ask(server.url, *"abc")] == list("ABC")
    assert len(server.requests) == 2


def test_the_key_is_sent_and_appears_nowhere_else(ask, tmp_path, caplog):
    caplog.set_level("DEBUG")
    echoes = in_turn(completion(f"you are {KEY}"), (400, f"bad {KEY}", {}), (401, f"not {KEY}", {}))
    with serving(echoes) as server:
        replies = ask(server.url, *"ab", concurrency=1)
        with pytest.raises(InputError, match=r"401.*check \$OPENAI_API_KEY") as refusal:
            ask(server.url, "c")
    assert set(server.keys) == {f"Bearer {KEY}"}
    kept = (tmp_path / "replies.jsonl").read_text()
    assert KEY not in f"{replies} {refusal.value} {caplog.text} {kept}"


def test_a_server_that_is_not_there_stops_the_run(ask):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with pytest.raises(RunError, match="cannot reach"):
            ask(f"http://127.0.0.1:{bound.getsockname()[1]}/v1", "a", retries=1)


@pytest.mark.parametrize(
    ("server", "word", "message"),
    [
        (f"http://me:{KEY}@localhost/v1", "retries=1", "put any key in the environment"),
        ("localhost:8000", "retries=1", "write a URL"),
        ("http://localhost/v1", f"api_key_env={KEY}", "name of a variable"),
        ("http://localhost/v1", "batch_size=2", "only without --server"),
        (None, "timeout=5", "only with --server"),
    ],
)
def test_settings_that_leak_or_do_nothing_are_refused(tmp_path, server, word, message):
    with pytest.raises(InputError, match=message) as refusal:
        open_assistant("m", server, [word], tmp_path / "replies", max_tokens=9)
    assert KEY not in str(refusal.value)


def test_a_local_model_keeps_to_a_schema_and_refuses_a_long_question(model_folder, tmp_path):
    settings = AssistantSettings(model=str(model_folder), max_tokens=30, max_prompt_tokens=40)
    questions = [Question("yes or no", SCHEMA), Question("fox " * 99)]
    held, long = Assistant(settings, tmp_path / "replies")(questions)
    assert json.loads(held.text)["word"] in ("yes", "no")
    assert "raise max_prompt_tokens" in long.failure
