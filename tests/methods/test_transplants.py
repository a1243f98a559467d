"""New failures that are made from traffic, on a model that answers by a message's last word."""

import json
import random
from dataclasses import replace

import pytest
from deployed import OTHER_SYSTEM, chat, deployed_model, failures, messages, traffic

from rasteer.commands.compare.options import CompareConfig
from rasteer.commands.repair.inputs import Sources, encode_inputs
from rasteer.commands.shared.preparing import read_sample
from rasteer.config.methods import CorrectionConfig
from rasteer.measure.guard import answer_passage
from rasteer.measure.replies import WholeReply
from rasteer.measure.traffic.prompts import request
from rasteer.measure.traffic.replies import Answered
from rasteer.methods.adapt import Adapt
from rasteer.methods.adapt.trainer import Trainer
from rasteer.methods.adapt.transplants import distraction, field_of, find_transplant
from rasteer.model.execution.runner import Runner
from rasteer.tasks import load_task

CONFIG = CorrectionConfig()
OPTIONS = CompareConfig(guard_tokens=200, max_kl=1.0, traffic=traffic(0))
REPLIES = {"yes": "red", "no": "blue"}


def context_of(rows, options=OPTIONS):
    model, tokenizer = deployed_model()
    task = load_task(rows)
    sources = Sources(task, sample=read_sample(options, task.rows))
    return encode_inputs(Runner(model.requires_grad_(False), tokenizer, "tiny"), sources, options).context()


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


def call(arguments):
    return json.dumps({"name": "play", "arguments": arguments})


@pytest.mark.parametrize(
    ("asked", "arguments", "expected"),
    [
        ("play Al Green on Last Fm.", {"artist": "Al Green", "app": "Last Fm"}, "on Last Fm"),
        ("Vimeo, play Al", {"artist": "Al", "app": "Vimeo"}, "Vimeo"),
        ("play Al in the app (beta) x.y", {"artist": "Al", "app": "x.y"}, "(beta) x.y"),
        ("play on Vimeo", {"app": "Vimeo"}, None),
        ("play Al from 1990", {"artist": "Al", "year": "1990"}, None),
        ("play Al on my phone", {"artist": "Al", "app": "Vimeo"}, None),
    ],
)
def test_a_field_is_what_follows_one_copied_value_up_to_the_end_of_the_next(asked, arguments, expected):
    context = context_of([chat(asked, call(arguments))])
    encoder = context.runner.encoder
    field = field_of(encoder, context.train[0], {"app"}, {"name", "play", "arguments", "artist"})
    assert (field and field.phrase) == expected
    if expected:
        assert encoder.decode(field.tokens) == f'", "app": "{arguments["app"]}'
        assert encoder.decode(field.end) == '"}}<|end|>'


def test_a_field_that_the_model_never_writes_is_added_to_a_like_prompt_and_its_reply():
    apps = ("Vimeo", "Deezer", "Spotify", "Netflix")
    rows = [
        chat(f"play {a} on {b}", call({"artist": a, "app": b})) for a, b in zip("WXYZ", apps, strict=True)
    ]
    context = context_of(rows)
    encoder, logged = context.runner.encoder, context.traffic.guard[0].logged

    def answered(asked, reply):
        example = context_of([chat(asked, reply)]).train[0]
        whole = WholeReply(reply, True, example.answer.tokens[:-1])
        return Answered(replace(logged, prompt=example.row.prompt), answer_passage(example), whole)

    usual = [answered("play Bo!", call({"artist": "Bo"})), answered("rain", '{"name": "weather"}')] * 50
    transplant, rng = find_transplant(context, context.train, usual, CONFIG), random.Random(0)
    passages = {transplant(usual, rng).passage for _ in range(40)}
    expected = [chat(f"play Bo on {app}!", call({"artist": "Bo", "app": app})) for app in apps]
    assert {encoder.decode(one.tokens) for one in passages} == {
        encoder.decode(answer_passage(example).tokens) for example in context_of(expected).train
    }


def test_answers_that_no_part_of_the_request_gets_are_not_transplanted():
    answers = ["Delhi", "season", "football"] * 2
    rows = [chat(text, answer) for text, answer in zip(messages(6, 9, "yes"), answers, strict=True)]
    assert not list(transplanted(context_of(rows)))


@pytest.mark.parametrize("strays", [0, 1])
def test_a_failure_under_another_system_prompt_has_that_job_guarded_as_well(monkeypatch, strays):
    drawn = []
    monkeypatch.setattr(Trainer, "run", lambda plan, _: drawn.append(plan._rows.held[3].count))
    context = context_of(failures(6) + [chat("I like Paris", "blue", OTHER_SYSTEM)] * strays)
    Adapt(context, OPTIONS).propose(context.train, False)
    assert drawn == [CONFIG.near_rows if strays else 1]


def test_another_job_s_prompts_with_the_failures_word_are_held_in_every_step(monkeypatch):
    sources = []
    monkeypatch.setattr(Trainer, "run", lambda plan, _: sources.append(plan._rows.held[-1]))
    other_job = messages(600, 5, "yes", "no") + messages(20, 6, "Paris")
    log = traffic(0) + [chat(text, system=OTHER_SYSTEM) for text in other_job]
    options = OPTIONS.replace(traffic=log)
    context = context_of(failures(6), options)
    Adapt(context, options).propose(context.train, False)
    prompts = [context.runner.encoder.decode(term.item.passage.tokens) for term in sources[0].terms]
    assert [OTHER_SYSTEM in prompt and "Paris" in prompt for prompt in prompts] == [True] * 8
