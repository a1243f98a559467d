"""The stages of `repair`, once the model is open."""

from dataclasses import replace
from importlib.metadata import version
from typing import Any

from rasteer._version import __version__
from rasteer.commands import aftermath
from rasteer.commands.diagnose import TOP, diagnosis_of
from rasteer.commands.preparing import check_components, encode_kept, encode_splits, evaluation, recorded
from rasteer.diagnosis.scores import Ranking
from rasteer.errors import log
from rasteer.measure.accuracy import Outcome, score_gains, warn_of_encoding
from rasteer.measure.examples import Example
from rasteer.measure.guard import Guard
from rasteer.measure.side_effects import free_generation, over_production
from rasteer.measure.statistics import changes
from rasteer.methods.candidates import Brief, Method
from rasteer.methods.evidence import Standard
from rasteer.methods.fit import Fit, Recipe
from rasteer.methods.rank import GAINS, SIZES, Rank
from rasteer.methods.verdict import Trial, Verdict
from rasteer.model.runner import Runner
from rasteer.patches.change import Change
from rasteer.patches.patch import Patch, new_patch
from rasteer.results.diagnosis import Diagnosis
from rasteer.results.repair import Repair
from rasteer.tasks import Row, Task


class Repairer:
    """`settings` holds the keyword arguments of `repair`."""

    def __init__(
        self,
        runner: Runner,
        task: Task,
        keep: list[str | Row],
        ranking: Ranking,
        settings: dict[str, Any],
        command: str,
    ) -> None:
        self.runner, self.task, self.ranking, self.command = runner, task, ranking, command
        self.components = settings["components"] or ("heads" if settings["method"] == "rank" else "both")
        check_components(runner, self.components)
        self.settings: dict[str, Any] = settings | {"components": self.components, "bos": runner.encoder.bos}
        self.match = settings["match"]
        self.examples = encode_splits(runner, task, self.match)
        self.split = next(split for split in ("test", "dev", "train") if self.examples[split])
        self.kept_rows, passages = encode_kept(runner, task, keep, settings["guard_tokens"])
        parts = ("fit", "choose", "verdict") if settings["method"] == "fit" else ("choose", "verdict")
        guard = Guard(runner, settings["seed"], passages, settings["guard_tokens"], parts)
        self.brief = Brief(runner, guard, self.match, settings["max_kl"], settings["seed"])

    def run(self) -> Repair:
        train, dev = self.examples["train"], self.examples["dev"]
        self._say_how_many_fail(*(("dev", dev) if dev else ("train", train)))
        promotion = self.settings["promotion_threshold"]
        diagnosis = diagnosis_of(
            self.runner, self.task, train, "both", self.ranking, promotion, TOP, self.command
        )
        standard = Standard(
            *(self.settings[name] for name in ("min_error_drop", "alpha", "cross_validate_below"))
        )
        verdict = Trial(self.brief, self._method(diagnosis), standard).run(train, dev, self.split == "test")
        before = self._score(self.examples[self.split], {})
        result = self._unrepaired(verdict, diagnosis, before)
        return result if verdict.reason else self._repaired(result, verdict, before)

    def _score(self, examples: list[Example], gains: dict[str, float]) -> list[Outcome]:
        return score_gains(
            self.runner, examples, gains, f"Scoring the {'patched' if gains else 'base'} model"
        )

    def _say_how_many_fail(self, split: str, examples: list[Example]) -> None:
        outcomes = self._score(examples, {})
        failing = sum(not outcome.correct(self.match) for outcome in outcomes)
        log.info("The model now fails %d of %d %s rows, by %s.", failing, len(examples), split, self.match)
        warn_of_encoding(examples, outcomes)

    def _method(self, diagnosis: Diagnosis) -> Method:
        settings = self.settings
        if settings["method"] == "rank":
            grid = settings["k"] or SIZES, settings["gain"] or GAINS
            return Rank(self.brief, self.components, self.ranking, settings["promotion_threshold"], *grid)
        chosen = {name: settings[name] for name in ("size", "steps", "margin", "max_gain")}
        recipe = Recipe(**chosen, spread=diagnosis.scores.spread.item())
        failing = [
            e for e, failed in zip(self.examples["train"], diagnosis.scores.failed, strict=True) if failed
        ]
        held = [
            e for e, o in zip(self.kept_rows, self._score(self.kept_rows, {}), strict=True) if o.by_tokens
        ]
        return Fit(self.brief, self.components, recipe, failing, held)

    def _unrepaired(self, verdict: Verdict, diagnosis: Diagnosis, before: list[Outcome]) -> Repair:
        examples, is_repair = self.examples[self.split], verdict.reason is None
        return Repair(
            repaired=False,
            reason=verdict.reason,
            message=verdict.message,
            advice=aftermath.advice(verdict.reason, self.settings, before),
            split=self.split,
            before=evaluation(examples, before, self.split, self.match),
            options=recorded(self.settings),
            command=self.command,
            diagnosis=diagnosis,
            verdict=verdict.evidence,
            candidates=[c.to_dict(self.match, is_repair and c is verdict.chosen) for c in verdict.candidates],
            examples=aftermath.sample_rows(self.runner, examples, before, before, self.match),
            warnings=list(self.task.warnings),
        )

    def _repaired(self, result: Repair, verdict: Verdict, before: list[Outcome]) -> Repair:
        assert verdict.chosen and verdict.drift
        runner, examples, gains = self.runner, self.examples[self.split], verdict.chosen.gains
        after = self._score(examples, gains)
        fixed, broken = changes(before, after, self.match)
        result = replace(
            result,
            repaired=True,
            after=evaluation(examples, after, self.split, self.match),
            kl=verdict.drift.kl,
            fixed=fixed,
            broken=broken,
            over_production=over_production(runner, examples, runner.steer(gains)),
            generation=free_generation(runner, examples, runner.steer(gains)),
            kept=aftermath.kept_figures(self.brief, self.kept_rows, gains),
            examples=aftermath.sample_rows(runner, examples, before, after, self.match),
            passages=aftermath.changed_passages(runner, verdict.passages, verdict.drift),
            leading_gains=aftermath.leading_gains(
                runner, self.examples["train"], result.diagnosis.scores, gains
            ),
        )
        patch = self._patch(result, gains)
        size = {"heads": len(patch.heads), "neurons": len(patch.neurons), "bytes": len(patch.to_json())}
        warnings = aftermath.cautions(result, before, after)
        message = aftermath.summary(result)
        return replace(result, patch=patch, size=size, message=message, warnings=result.warnings + warnings)

    def _patch(self, result: Repair, gains: dict[str, float]) -> Patch:
        assert result.after
        sides = {"before": result.before, "after": result.after}
        effect = {name: {"accuracy": side.accuracy, "groups": side.groups} for name, side in sides.items()}
        details = {
            "task": {"name": self.task.name, "hash": self.task.hash},
            **{name: self.settings[name] for name in ("method", "components", "match", "seed", "max_kl")},
            "effect": {"split": self.split, **effect, "kl": result.kl},
            "versions": {
                "rasteer": __version__,
                **{name: version(name) for name in ("torch", "transformers")},
            },
        }
        return new_patch(self.runner, Change(gains), details)
