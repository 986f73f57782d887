"""When two pieces of text say the same, by their words alone."""

import re
import string
from functools import lru_cache

_ARTICLES = re.compile(r"\b(a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_WORD = re.compile(r"[^\W_]+")
_ENDING = re.compile(r"(?<=\w{3})(ies|ied|ing|ers?|ors?|ed|es|e|y|(?<!s)s)$")

STOP_WORDS = frozenset(
    """
    a about after all also although an and another any are as at be because been before being
    between both but by can could did do does during each either for from had has have he her here
    him his how however i if in into is it its many more most much no not of on one or other over
    she since so some such than that the their them then there these they this those to under until
    was we were what when where which while who whom whose why will with would yes you
    """.split()  # noqa: SIM905
)


@lru_cache(maxsize=1024)
def normalise(answer: str) -> str:
    """HotpotQA's exact match ignores case, ASCII punctuation, articles and spacing."""
    return " ".join(_ARTICLES.sub(" ", answer.lower().translate(_NO_PUNCTUATION)).split())


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


@lru_cache(maxsize=1024)
def stems(text: str) -> frozenset[str]:
    """The content words, less their endings, so that `director` meets `directed`."""
    content = (w for w in words(text) if w not in STOP_WORDS and (len(w) > 1 or w.isdigit()))
    return frozenset(_ENDING.sub("", word) for word in content)
