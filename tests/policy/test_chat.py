import pytest
from tokenizers import processors

from ecpo_ray.policy.chat import Chat
from ecpo_ray.tasks.protocol import Prompt
from tests.models import SECOND_STOP, model_settings

THINKING_TEMPLATE = (
    "{{ messages[-1].content }}{% if enable_thinking is false %}<think></think>{% endif %}"
)


def chat_of(folder, **changes):
    return Chat(model_settings(folder, **changes))


@pytest.mark.parametrize("template", ["{{ bos_token }}{{ messages[-1].content }}", None])
def test_a_prompt_has_one_bos(model_folder, template):
    chat = chat_of(model_folder)
    tokenizer = chat.tokenizer
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", bos)]
    )
    tokenizer.chat_template = template
    assert tokenizer.encode("yes")[0] == bos

    prompt = chat.encode(Prompt("yes or no"))
    assert prompt[0] == bos
    assert (*prompt, *chat.demonstration(Prompt("yes or no"), "no")).count(bos) == 1


def test_a_template_that_refuses_a_system_message_gets_it_in_the_users_turn(model_folder):
    chat = chat_of(model_folder)
    chat.tokenizer.chat_template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "{{ messages[0].content }}"
    )
    assert chat.tokenizer.decode(chat.encode(Prompt("yes", system="say"))) == "say\n\nyes"


def test_only_the_final_stop_token_leaves_the_answer(model_folder):
    chat = chat_of(model_folder)
    yes, beyond = tuple(chat.tokenizer.encode("yes")), chat.vocab_size - 1
    assert chat.stop_ids == (chat.tokenizer.eos_token_id, SECOND_STOP)
    assert chat.answer((*yes, chat.stop_ids[0])) == chat.answer((*yes, SECOND_STOP)) == "yes"
    assert chat.answer((SECOND_STOP, *yes)) == "<|answer|>yes"
    assert chat.answer((*yes, beyond, beyond, *yes)) == "yes\ufffd\ufffdyes"


@pytest.mark.parametrize("thinking", [False, True])
def test_thinking_is_explicit_in_the_template(model_folder, thinking):
    chat = chat_of(model_folder, thinking=thinking)
    chat.tokenizer.chat_template = THINKING_TEMPLATE
    rendered = chat.tokenizer.decode(chat.encode(Prompt("yes")))
    assert rendered == ("yes" if thinking else "yes<think></think>")
    assert chat.answer(chat.demonstration(Prompt("yes"), "A a b")) == "A a b"


@pytest.mark.parametrize(
    ("thinking", "text", "answer"),
    [
        (True, "<think>B - a</think>\n\nA a b", "A a b"),
        (True, "the template opened it</think>A a b", "A a b"),
        (True, "<think>A a b", ""),
        (True, "A a b", ""),
        (False, "<think>B - a</think>A a b", "A a b"),
        (False, "A a b", "A a b"),
    ],
)
def test_only_text_after_the_closing_tag_is_verified(model_folder, thinking, text, answer):
    chat = chat_of(model_folder, thinking=thinking)
    assert chat.answer(tuple(chat.tokenizer.encode(text))) == answer
