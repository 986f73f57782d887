import pytest

from ecpo_ray.corpora.linking import link_by_name


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("The hackers", "hackers"),
        ("Orla\u2019s", "orla"),
        ("Orla 's", "Orla"),
        ("the U.S.", "US"),
        ('"Fancy  Bear"', "Fancy-Bear"),
        ("Cafe\u0301", "CAF\u00c9"),
    ],
)
def test_the_same_words_are_one_entity(one, other):
    assert link_by_name("d", one) == link_by_name("d", other) is not None


@pytest.mark.parametrize(
    ("one", "other"), [("hacker", "hackers"), ("C++", "C"), ("\u0915\u093f", "\u0915\u0940")]
)
def test_other_words_are_another_entity(one, other):
    assert link_by_name("d", one) != link_by_name("d", other)


def test_an_entity_belongs_to_its_document():
    assert link_by_name("d1", "the police") != link_by_name("d2", "the police")


@pytest.mark.parametrize("mention", ["They", "I", "us", "who", "someone", "all those", "its", '"'])
def test_a_pronoun_is_no_entity(mention):
    assert link_by_name("d", mention) is None
