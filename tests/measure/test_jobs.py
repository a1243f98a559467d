"""Which of a log's prompts are of the task's job."""

import random

import pytest

from rasteer.measure.traffic.prompts import TaskSystems
from rasteer.tasks import Prompt

PREAMBLE = "You answer for a shop. "
JOB = PREAMBLE + "Use only the passage, and say yes or no."


def asked(system):
    return Prompt(messages=({"role": "system", "content": system}, {"role": "user", "content": "Is it?"}))


def passage(seed):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdef", k=4)) + "." * (at % 9 == 8) for at in range(180))


@pytest.mark.parametrize("template", [JOB + "\nPassage: {}", "<doc>{}</doc>" + JOB, JOB + " {} Be brief."])
@pytest.mark.parametrize("failures", [1, 2, 5])
@pytest.mark.parametrize("passages", [40, 25])
def test_one_failure_shows_a_job_whose_system_prompt_holds_retrieved_text(template, failures, passages):
    job = [asked(template.format(passage(n % passages))) for n in range(80 if passages == 25 else 40)]
    others = [asked(PREAMBLE + "Route the ticket.")] * 99
    others += [asked(f"{PREAMBLE}Sum this up: {passage(n)}") for n in range(30)]
    systems = TaskSystems([asked(template.format(passage(100 + n))) for n in range(failures)], job + others)
    assert (len(set(map(systems.key, job))), systems.key(job[0])[1], systems.count) == (1, True, 1)
    assert not any(systems.key(prompt)[1] for prompt in others)


def test_fixed_jobs_that_share_a_preamble_stay_apart():
    jobs = [asked(PREAMBLE + order) for order in ("Route it.", "Translate it.", "Sum it up.", "Reply.")]
    systems = TaskSystems(jobs[:1], jobs * 10)
    assert [systems.key(prompt)[1] for prompt in jobs] == [True, False, False, False]
