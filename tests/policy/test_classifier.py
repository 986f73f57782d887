import numpy as np
import pytest
import torch

from ecpo_ray.policy.classifier import Classifier
from tests.models import save_classifier

PROMPTS = ["rank these", "rank these", "a much longer question than the other two are"]
ANSWERS = ["A", "B a b and a good deal more, so that the others are padded", ""]


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_a_text_scores_the_same_alone_and_padded_in_its_own_tokens(tmp_path, architecture):
    model, tokenizer = save_classifier(tmp_path, architecture)
    classifier = Classifier(str(tmp_path))
    together = classifier.scores(PROMPTS, ANSWERS)
    alone = [classifier.scores([p], [a])[0] for p, a in zip(PROMPTS, ANSWERS, strict=True)]
    with torch.no_grad():
        expected = [
            model(torch.tensor([tokenizer.encode(f"{prompt}\n{answer}")])).logits.item()
            for prompt, answer in zip(PROMPTS, ANSWERS, strict=True)
        ]
    np.testing.assert_allclose(together, expected, atol=1e-5)
    np.testing.assert_allclose(alone, expected, atol=1e-5)
    assert np.ptp(expected) > 0.01


def test_a_text_that_is_too_long_keeps_its_answer(tmp_path):
    save_classifier(tmp_path, "bert")
    scores = Classifier(str(tmp_path)).scores(["word " * 999] * 2, ["yes", "certainly not"])
    assert scores[0] != scores[1]
