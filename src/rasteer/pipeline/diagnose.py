"""From every component's scores to a diagnosis."""

from rasteer.config.shared import RankingOptions
from rasteer.diagnosis.scores import Ranking, Scores
from rasteer.diagnosis.tokens import promoted_tokens
from rasteer.measure.examples import Example
from rasteer.model.runner import Runner
from rasteer.pipeline.records import model_record, task_record
from rasteer.results.diagnosis import Diagnosis
from rasteer.tasks import Task

TOP = 20


def diagnosis_of(
    runner: Runner, task: Task, train: list[Example], scores: Scores, config: RankingOptions, command: str
) -> Diagnosis:
    ranking = Ranking(config.metric, config.accuracy_threshold, config.near_top_only)
    names = [
        scores.name(index)
        for kind in ("heads", "neurons")
        for index in scores.ranked(kind, ranking)[:TOP].tolist()
    ]
    names += [entry["name"] for sign in (1, -1) for entry in scores.pushing(sign, TOP)]
    promotes = promoted_tokens(runner, train, list(dict.fromkeys(names)))
    return Diagnosis(
        model_record(runner),
        task_record(task),
        scores,
        ranking,
        config.promotion_threshold,
        TOP,
        promotes,
        command,
    )
