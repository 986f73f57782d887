"""Invented articles in CASIE's layout, and an encoder small enough to learn them in seconds."""

from random import Random
from string import ascii_lowercase, digits

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

from tests.handwritten import save
from tests.releases import casie_article

GANGS = ["Vex", "Kraken Crew", "Moth", "Sable Group", "Onyx", "Tarn Crew"]
VICTIMS = ["Ash Bank", "Elm Clinic", "Fir School", "Oak Mill", "Yew Hotel"]
VERBS = {"Phishing": "tricked", "Databreach": "robbed", "Ransom": "extorted"}
FILLER = "rain fell on the quiet town while prices rose again and trains ran late".split()  # noqa: SIM905


def article(n):
    """One gang takes every step, and another only one. Half of the sentences are passive."""
    rng = Random(n)
    gang, other = rng.sample(GANGS, 2)
    deeds = [(gang, subtype) for subtype in VERBS]
    deeds.insert(rng.randrange(4), (other, rng.choice(list(VERBS))))
    sentences, events = [], []
    for (who, subtype), victim in zip(deeds, rng.sample(VICTIMS, 4), strict=True):
        verb, aside = VERBS[subtype], " ".join(rng.sample(FILLER, 4))
        deed = rng.choice([f"{who} {verb} {victim}", f"{victim} was {verb} by {who}"])
        sentences.append(f"{deed} as {aside}.")
        events.append((subtype, verb, {"Attacker": who, "Victim": victim}))
    return casie_article(" ".join([*sentences, f"Report {n}."]), *events)


def release(folder, change=lambda n, one: one, numbers=range(50)):
    return save(folder, {f"data/annotation/{n}.json": [change(n, article(n))] for n in numbers})


def save_encoder(folder):
    words = " ".join([*GANGS, *VICTIMS, *VERBS.values(), *FILLER, "was by as report ."])
    letters = [prefix + letter for prefix in ("", "##") for letter in ascii_lowercase + digits]
    pieces = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words.lower().split(), *letters])
    tokenizer = Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 68}
    config = BertConfig(vocab_size=len(pieces), num_hidden_layers=1, num_attention_heads=2, **sizes)
    BertModel(config).save_pretrained(folder)
    return folder
