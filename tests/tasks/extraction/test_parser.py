import ast
import sys
import warnings

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ecpo_ray.tasks.extraction.parser import MOST_CHARACTERS, Call, ParseError, parse

PIECES = [*"[](),=\"'\\#\n ", "A", "mention", "Role", "None", "result", "```", '"x"', "\\N{", "\\u"]
NAMES = st.from_regex(r"[A-Z][a-z]?_[a-z]{0,3}", fullmatch=True)
CALLS = st.builds(Call, NAMES, st.text(), st.dictionaries(NAMES, st.lists(st.text(), max_size=3)))


def code_of(calls):
    def call(one):
        fields = [f"{name}={value!r}" for name, value in one.fields.items()]
        return f"{one.name}({', '.join([f'mention={one.mention!r}', *fields])})"

    return f"[{', '.join(map(call, calls))}]"


@given(st.lists(CALLS, max_size=4))
def test_it_reads_what_python_writes(calls):
    assert parse(code_of(calls)) == calls


@given(st.text() | st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_gives_calls_or_a_parse_error(text):
    try:
        calls = parse(text)
    except ParseError:
        return
    assert all(isinstance(call, Call) for call in calls)


@given(st.lists(st.sampled_from([*"\\'abfnqtxuUN{}0179 é", '\\"', "\\\n", "\\\\"])).map("".join))
@example("\\7 \\777 \\q")
def test_a_string_means_what_it_does_to_python(inside):
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = [Call("A", ast.literal_eval(f'"{inside}"'), {})]
        except SyntaxError:
            expected = None
    with warnings.catch_warnings(action="error"):
        try:
            assert parse(f'[A(mention="{inside}")]') == expected
        except ParseError:
            assert expected is None


@given(st.lists(CALLS, min_size=1, max_size=2), st.data())
def test_no_answer_that_was_cut_short_parses(calls, data):
    code = code_of(calls)
    with pytest.raises(ParseError):
        parse(code[: data.draw(st.integers(0, len(code) - 1))])


@pytest.mark.parametrize(
    "answer",
    [
        '```python\nresult = [\n  A(mention="x", R=["y",], S=None),  # found\n]\n```',
        " [A( R = 'y', S=[], mention=['x'] )]\n",
    ],
)
def test_the_usual_ways_of_writing_a_list_agree(answer):
    assert parse(answer) == [Call("A", "x", {"R": ["y"], "S": []})]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("", "expected `\\[`"),
        ('[A(R=["y"])]', "needs one mention"),
        ('[A(mention="x", R=["y"], R=["z"])]', "R twice"),
        ('[A(mention="x")] and more', "expected the end"),
        ('[A(mention="x", R=[["y"]])]', "expected a string"),
        ('[A(mention="x", R=[' + '"y",' * 5000 + "])]", "more than 4,096 strings"),
        ("[" + " " * MOST_CHARACTERS + "]", "more than 200,000 characters"),
    ],
    ids=range(7),
)
def test_what_is_no_list_of_events_is_refused_with_the_reason(answer, message):
    with pytest.raises(ParseError, match=message):
        parse(answer)


@pytest.mark.parametrize(
    "piece", ["[", "(", "A(b=", "-", "a.", '"', '\\"', " ", "#", "lambda:", "' "]
)
def test_answers_that_sink_a_general_parser_are_refused(piece):
    """At this length, quadratic time would run into the test's time limit."""
    with pytest.raises(ParseError):
        parse("[A(mention=" + piece * (MOST_CHARACTERS // len(piece) - 20))


@pytest.mark.parametrize(
    "shape",
    ["CALL", "[CALL]", "[A(mention=CALL)]", "[A(mention=f'{CALL}')]", "[A(**CALL)]", "[];CALL"],
)
def test_code_in_an_answer_never_runs(shape, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ParseError):
        parse(shape.replace("CALL", 'open("ran", "w")'))
    assert parse('[exit(mention="1"), __import__(mention="this")]')[0].name == "exit"
    assert not list(tmp_path.iterdir())
    assert "this" not in sys.modules
