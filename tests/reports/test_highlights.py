from hypothesis import given, settings
from hypothesis import strategies as st

from ecpo_ray.reports.highlights import CONTEXT, WHOLE_UP_TO, Mark, pieces

offsets = st.integers(-1, 13)
marks = st.builds(Mark, offsets, offsets, st.sampled_from("123"), faulty=st.booleans())


@settings(max_examples=100)
@given(st.text(min_size=8, max_size=12), st.lists(marks, max_size=6))
def test_each_character_gets_the_marks_that_cover_it(text, given):
    found = list(pieces(text, given))
    assert "".join(piece.text for piece in found) == text
    inside = [mark for mark in given if 0 <= mark.start < mark.end <= len(text)]
    for piece in found:
        assert set(piece.closed) == {mark.owner for mark in inside if mark.end == piece.end}
        for at in range(piece.start, piece.end):
            covering = [mark for mark in inside if mark.start <= at < mark.end]
            assert set(piece.owners) == {mark.owner for mark in covering}
            assert ("faulty" in piece.classes) == any(mark.faulty for mark in covering)


def test_a_long_text_keeps_whole_words_around_each_mark():
    text = "filler " * WHOLE_UP_TO + "needle" + " filler" * WHOLE_UP_TO
    start = text.index("needle")
    found = list(pieces(text, [Mark(start, start + 6, "1")]))
    kept = [piece for piece in found if piece.text is not None]
    assert [piece.text for piece in kept if piece.owners] == ["needle"]
    assert all(piece.text == text[piece.start : piece.end] for piece in kept)
    assert {word for piece in kept for word in piece.text.split()} == {"filler", "needle"}
    assert 3 * CONTEXT < sum(len(piece.text) for piece in kept) < 5 * CONTEXT
    assert sum(piece.end - piece.start for piece in found) == len(text)
