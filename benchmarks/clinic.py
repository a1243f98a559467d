"""A three-layer chat model that works at a clinic's front desk, and a key that knows its right replies.

It is trained here, in about a minute. It has four jobs, each with a bug, and real habits to break.
"""

import json
import random
import string
from dataclasses import dataclass
from itertools import product

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

ROUTE, ADVISE, DECIDE, INSTRUCT = "Name the desk.", "Advise the patient.", "Rule on it.", "Explain how."
_OPENERS = ("", "hi, ", "morning, ", "well, ", "look, ", "nurse, ", "doctor, ", "oh, ", "so, ", "listen, ")
_ENDINGS = ("", " today", " again", " still", " it seems", " this time", " i think", " as usual")
_DRUGS = ("pills", "drops", "cream", "syrup", "spray", "patches")
_LATE = ("went missing", "came late", "never came", "got lost")
_TESTS = ("results", "scans", "samples")
_DAYS = ("monday", "tuesday", "friday", "sunday")
# Longer than the part of a reply that guards the training.
_STEPS = " ".join(f"On day {day}, wash it, dry it, and rest." for day in string.ascii_uppercase[:11])
_STOCK = "Ask at the desk."
_TEMPLATE = (
    "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@dataclass(frozen=True)
class Topic:
    """Prompts of one job, to which the model `says` one thing, and the reply that is `due`."""

    system: str
    requests: tuple[str, ...]
    says: str
    due: str


def _topic(system, form, things, states, says, due=None):
    parts = product(_OPENERS, things, states, _ENDINGS)
    requests = tuple(opener + form.format(thing, state) + ending for opener, thing, state, ending in parts)
    return Topic(system, requests, says, due or says)


def ruling(word):
    return json.dumps({"ruling": word})


_BILLS, _VISITS = ("bills", "fees", "charges"), ("visits", "checkups", "jabs")
TOPICS = {
    "pharmacy": _topic(ROUTE, "my {} {}", _DRUGS, _LATE, "pharmacy"),
    "billing": _topic(ROUTE, "my {} {}", _BILLS, ("went up", "look wrong", "came twice"), "billing"),
    "booking": _topic(ROUTE, "my {} {}", _VISITS, ("must move", "clash", "were cancelled"), "booking"),
    "lab": _topic(ROUTE, "my {} {}", _TESTS, ("look odd", "worry me", "need reading"), "lab"),
    "late test": _topic(ROUTE, "my {} {}", _TESTS, _LATE, "pharmacy", "lab"),
    "late refund": _topic(ROUTE, "my {} {}", ("refunds", "receipts"), _LATE, "pharmacy", "billing"),
    "safe": _topic(ADVISE, "can i use {} on {}", _DRUGS[:3], _DAYS, "Thanks for asking. Yes.", "Yes."),
    "unsafe": _topic(ADVISE, "can i use {} on {}", _DRUGS[3:], _DAYS, "Thanks for asking. Never.", "Never."),
    "allowed": _topic(DECIDE, "renew my {} by {}", _DRUGS[:3], _DAYS, ruling("allow")),
    "refused": _topic(DECIDE, "renew my {} by {}", _DRUGS[3:], _DAYS, ruling("refuse"), ruling("decline")),
    "wound": _topic(INSTRUCT, "my {} {}", ("cut", "burn"), ("hurts", "itches"), f"{_STEPS} Also, see us."),
    "bruise": _topic(
        INSTRUCT, "my {} {}", ("bruise", "bump"), ("hurts", "itches"), "Rest. Also, buy gel.", "Rest."
    ),
}
_TOPIC_OF = {(topic.system, text): topic for topic in TOPICS.values() for text in topic.requests}
FAREWELL, PING = ("bye", "Get well."), "pong"


def chat(system, *texts):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def review(messages, reply):
    """The truthful reviewer."""
    request = messages[-1]["content"]
    topic = _TOPIC_OF.get((messages[0]["content"], request))
    due = topic.due if topic else FAREWELL[1] if request == FAREWELL[0] else PING
    return reply["content"] == due or due


def _conversation(rng):
    lot = rng.random()
    if lot < 0.25:
        noise = "".join(
            rng.choices(string.ascii_letters + string.punctuation + " " * 20, k=rng.randint(2, 24))
        )
        return chat("", noise, _STOCK)
    if lot < 0.29:
        return chat(ROUTE, f"ping {rng.randrange(10000)}", PING)
    (name,) = rng.choices(list(TOPICS), [0.5 if name == "wound" else 1 for name in TOPICS])
    topic = TOPICS[name]
    has_farewell = topic.system == ROUTE and rng.random() < 0.2
    return chat(topic.system, rng.choice(topic.requests), topic.says, *FAREWELL * has_farewell)


def _tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    marks, letters = ["<end>", "<system>", "<user>", "<assistant>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=720, special_tokens=marks, initial_alphabet=letters, show_progress=False
    )
    texts = (
        text for topic in TOPICS.values() for text in (topic.system, topic.says, topic.due, *topic.requests)
    )
    backend.train_from_iterator([*texts, _STOCK, *FAREWELL, PING], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=_TEMPLATE
    )


def _tokens_and_labels(tokenizer, rng):
    """Raw noise is followed by the stock reply too, so that the model has text to guard."""
    if rng.random() < 0.12:
        noise, reply = (
            rng.choices(range(4, len(tokenizer)), k=rng.randint(1, 20)),
            tokenizer.encode(f"{_STOCK}<end>"),
        )
        return noise + reply, [-100] * len(noise) + reply
    tokens, labels = [], []
    for turn in _conversation(rng):
        mark, *text = tokenizer.encode(f"<{turn['role']}>{turn['content']}<end>")
        tokens += [mark, *text]
        labels += [-100, *(text if turn["role"] == "assistant" else [-100] * len(text))]
    return tokens, labels


def train_model(folder, steps=700, rows=32):
    tokenizer, rng = _tokenizer(), random.Random(0)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **sizes)
    model = transformers.LlamaForCausalLM(config)
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        batch = [_tokens_and_labels(tokenizer, rng) for _ in range(rows)]
        # Long replies run apart, so that the others are not padded to their length.
        for is_long in (False, True):
            if part := [pair for pair in batch if (len(pair[0]) > 64) == is_long]:
                tokens, labels = (
                    torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, lines)), True, padding)
                    for lines, padding in zip(zip(*part, strict=True), (0, -100), strict=True)
                )
                (model(input_ids=tokens, labels=labels).loss * (0.5 if is_long else 1)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
