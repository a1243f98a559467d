"""New failures that are made from traffic, on a model that answers by a message's last word."""

import random

import pytest
from deployed import OTHER_SYSTEM, chat, deployed_model, failures, messages, traffic

from rasteer.commands.preparing import read_sample
from rasteer.config.commands import CompareConfig
from rasteer.config.methods import CorrectingConfig
from rasteer.measure.traffic.prompts import request
from rasteer.methods.adapt import Adapt
from rasteer.methods.adapt.correcting import Correcting
from rasteer.methods.adapt.transplants import distraction, find_transplant
from rasteer.model.execution.runner import Runner
from rasteer.pipeline.inputs import Sources, encode_inputs
from rasteer.tasks import load_task

CONFIG = CorrectingConfig()
OPTIONS = CompareConfig(guard_tokens=200, max_kl=1.0, traffic=traffic(0))
REPLIES = {"yes": "red", "no": "blue"}


def context_of(rows):
    model, tokenizer = deployed_model()
    task = load_task(rows)
    sources = Sources(task, sample=read_sample(OPTIONS, task.rows))
    return encode_inputs(Runner(model.requires_grad_(False), tokenizer, "tiny"), sources, OPTIONS).context()


def transplanted(context, count=20):
    """Each host's request and reply, and the text and reply of the failure that is made from it."""
    usual = [row for row in context.traffic.guard if row.logged.in_task]
    transplant, decode = find_transplant(context, context.train, usual, CONFIG), context.runner.encoder.decode
    for host in usual[:count] if transplant else ():
        passage = transplant([host], random.Random(0)).passage
        prompt, reply = passage.tokens[: passage.start], passage.tokens[passage.start : -1]
        yield request(host.logged.prompt), decode(host.reply.tokens), decode(prompt), decode(reply)


def distracted():
    """The first request is meant, and the model answers the second."""
    meant = messages(4, 5, "yes") + messages(4, 6, "no")
    return [
        chat(f"{text} {other}", REPLIES[text.split()[-1]])
        for text, other in zip(meant, messages(4, 7, "no") + messages(4, 8, "yes"), strict=True)
    ]


def test_a_word_that_the_failures_share_makes_any_prompt_due_their_answer():
    made = list(transplanted(context_of(failures(6))))
    assert len(made) == 20
    for asked, _, prompt, reply in made:
        assert asked in prompt.replace(" paris", "") and " paris" in prompt
        assert reply == "blue"


def test_a_request_among_distracting_words_is_due_its_own_reply():
    made = list(transplanted(context_of(distracted())))
    assert {reply for *_, reply in made} == {"red", "blue"}
    for asked, replied, prompt, reply in made:
        assert asked in prompt and f"{asked}<|end|>" not in prompt
        assert reply == replied


def test_a_distraction_is_an_end_of_the_request_without_which_the_model_is_right():
    context = context_of(distracted())
    pairs = [(request(row.row.prompt), distraction(context, row, CONFIG)) for row in context.train]
    cut = [(text, around) for text, around in pairs if around]
    assert len(cut) >= 4
    for text, (before, after) in cut:
        assert text.startswith(before) and text.endswith(after) and bool(before) != bool(after)
        assert len(text.removeprefix(before).removesuffix(after).split()) >= 3


def test_answers_that_no_part_of_the_request_gets_are_not_transplanted():
    answers = ["Delhi", "season", "football"] * 2
    rows = [chat(text, answer) for text, answer in zip(messages(6, 9, "yes"), answers, strict=True)]
    assert not list(transplanted(context_of(rows)))


@pytest.mark.parametrize("strays", [0, 1])
def test_a_failure_under_another_system_prompt_has_that_job_guarded_as_well(monkeypatch, strays):
    drawn = []
    monkeypatch.setattr(Correcting, "run", lambda plan, _: drawn.append(plan._config.other_rows))
    context = context_of(failures(6) + [chat("I like Paris", "blue", OTHER_SYSTEM)] * strays)
    Adapt(context, OPTIONS).propose(context.train, False)
    assert drawn == [CONFIG.guard_rows if strays else CONFIG.other_rows]
