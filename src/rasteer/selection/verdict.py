"""Making a patch with a method, and putting it to the test."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rasteer.config.selection import SELECTION
from rasteer.config.shared import Criteria
from rasteer.errors import log
from rasteer.measure.accuracy import Outcome
from rasteer.measure.examples import Example
from rasteer.measure.statistics import changes
from rasteer.methods.base import Method
from rasteer.methods.context import Candidate, Context, interleaved
from rasteer.patches.change import Change
from rasteer.progress import heading
from rasteer.selection.budget import Selection, best_over_budget, budget_for, select
from rasteer.selection.evidence import Finding, HeldOut, copies, right_prompts
from rasteer.selection.halving import SuccessiveHalving


@dataclass(frozen=True)
class Verdict:
    """If the finding has no reason, the selection's chosen candidate is a repair."""

    finding: Finding
    selection: Selection = field(default_factory=lambda: Selection([]))


def reach_verdict(method: Method, criteria: Criteria, has_test: bool) -> Verdict:
    context = method.context
    train, dev = context.train, context.dev
    if not _errors(context, dev) and not _errors(context, train):
        message = f"The model already gets all {len(train) + len(dev):,} train and dev rows right."
        return Verdict(Finding("nothing_to_repair", message))
    fresh, few = _fresh_dev(context), criteria.cross_validate_below
    # A small dev part with a handful of errors could not pass the test even if all were fixed.
    is_weak = len(copies(fresh)) < few and _errors(context, fresh) < SELECTION.fewest_errors
    if not fresh or is_weak or len(copies(train + dev)) < few:
        verdict = _cross_validated(method, criteria, train + dev if has_test else train)
    else:
        verdict = _on_dev(method, criteria)
    return _unless_forgotten(context, verdict)


def _unless_forgotten(context: Context, verdict: Verdict) -> Verdict:
    """An earlier update that is trained further can be squeezed into the budget at its own task's cost."""
    chosen = verdict.selection.chosen
    if verdict.finding.reason or not (chosen and isinstance(chosen.change, Change) and chosen.change.revises):
        return verdict
    for rows in context.earlier_tasks:
        outcomes = context.score(chosen, rows, "Scoring an earlier task")
        # By any measure, since that task may have had another than this one.
        lost = sum(not (own.correct("text") or own.correct("tokens")) for own in outcomes)
        if lost >= SELECTION.fewest_rows_lost and lost > SELECTION.largest_group_loss * len(rows):
            budget = budget_for(max(2 * context.earlier_kl, context.max_kl))
            message = (
                f"Within the KL budget of {context.max_kl:g}, the patch would break {lost} of {len(rows)} "
                f"rows of an earlier repair, whose own KL is {context.earlier_kl:.2g}. "
                f"Try --max-kl {budget:g}."
            )
            return replace(verdict, finding=Finding("over_budget", message, verdict.finding.evidence))
    return verdict


def choose_on_dev(method: Method) -> tuple[SuccessiveHalving, Selection]:
    """The one way in which `repair` and `compare` choose among a method's candidates."""
    context = method.context
    halving = SuccessiveHalving(context, _fresh_dev(context) or context.dev)
    varied = _errors(context, context.dev) >= SELECTION.errors_to_choose_by
    return halving, select(halving, method.propose(context.train, varied))


def _fresh_dev(context: Context) -> list[Example]:
    """A copy of a train row could be right by heart, so it is no evidence."""
    learnt = {example.row.prompt.loose_key for example in context.train}
    return [example for example in context.dev if example.row.prompt.loose_key not in learnt]


def _errors(context: Context, rows: Sequence[Example]) -> int:
    """How many prompts have a row that the base model gets wrong."""
    pairs = zip(rows, context.base(rows), strict=True)
    return len(copies([example for example, outcome in pairs if not outcome.correct(context.match)]))


def _held_out(context: Context, criteria: Criteria, basis: str, rows: Sequence[Example]) -> HeldOut:
    one_answer = len({example.label for example in context.train + context.dev}) == 1
    return HeldOut(criteria, context.match, basis, rows, context.base(rows), one_answer)


def _on_dev(method: Method, criteria: Criteria) -> Verdict:
    context, (halving, selection) = method.context, choose_on_dev(method)
    held_out = _held_out(context, criteria, "dev", halving.rows)

    def test(candidate: Candidate) -> Finding:
        halving.run(candidate)
        return held_out.test(candidate.outcomes, sum(bool(c.outcomes) for c in selection.candidates))

    finding = test(selection.chosen) if selection.chosen else _none_chosen(context, selection)
    if finding.reason is None:
        return Verdict(finding, selection)
    selection.candidates.extend(method.beyond_budget(context.train))
    costly = best_over_budget(halving, selection.candidates)
    if costly and test(costly).reason is None:
        message = _budget_needed(context, [costly], costly.outcomes)
        finding = Finding("over_budget", message, finding.evidence)
    return Verdict(_with_cause(method, finding, selection.chosen, context.train), selection)


def _cross_validated(method: Method, criteria: Criteria, final: list[Example]) -> Verdict:
    context = method.context
    folds = _folds(context.train + context.dev, context.seed)
    if len(folds) < 2:
        return Verdict(Finding("chance", "One prompt is too few to show that a repair is more than chance."))
    log.info("There are few rows, so the verdict is cross-validated over %d folds.", len(folds))
    rests = [[example for fold in folds if fold is not held for example in fold] for held in folds]
    proposed, winners, alpha_left = [], [], criteria.alpha
    for number, rest in enumerate(rests, 1):
        with heading(f"Fold {number} of {len(folds)}"):
            proposed.append(method.propose(rest, False))
            winners.append(_fold_winner(context, rest, proposed[-1]))
            is_interim = _may_stop(method, folds, number)
            if not is_interim and number < len(folds):
                continue
            alpha = SELECTION.interim_alpha_share * criteria.alpha if is_interim else alpha_left
            rows, alpha_left = [row for fold in folds[:number] for row in fold], alpha_left - alpha
            held_out = _held_out(context, criteria.replace(alpha=alpha), "cross-validation", rows)
            finding = held_out.test(_out_of_fold(context, folds[:number], winners), 1)
        if finding.reason is None:
            break
    if finding.reason is None:
        with heading("All rows"):
            return _final_patch(method, criteria, final, finding)
    costly = [
        best_over_budget(SuccessiveHalving(context, rest), candidates + method.beyond_budget(rest)) or winner
        for rest, candidates, winner in zip(rests, proposed, winners, strict=True)
    ]
    if costly != winners and not held_out.test(outcomes := _out_of_fold(context, folds, costly), 1).reason:
        message = _budget_needed(context, list(filter(None, costly)), outcomes)
        return Verdict(Finding("over_budget", message, finding.evidence))
    return Verdict(_with_cause(method, finding, winners[0], rests[0]))


def _may_stop(method: Method, folds: list[list[Example]], done: int) -> bool:
    """Only if the model fails every row of the folds to come, which then have nothing to break."""
    context, later = method.context, [row for fold in folds[done:] for row in fold]
    if not (method.stops_early and later and done <= SELECTION.interim_looks):
        return False
    return not any(outcome.correct(context.match) for outcome in context.base(later))


def _final_patch(method: Method, criteria: Criteria, rows: list[Example], finding: Finding) -> Verdict:
    """The folds vouch for the method alone. The final patch may be weakened, so it must fix its own rows."""
    context, halving = method.context, SuccessiveHalving(method.context, rows)
    selection = select(halving, method.propose(rows, False))
    if selection.chosen is None:
        return Verdict(replace(_none_chosen(context, selection), evidence=finding.evidence), selection)
    fixed, broken = changes(context.base(halving.rows), selection.chosen.outcomes, context.match)
    if fixed - broken < criteria.min_error_drop * _errors(context, rows):
        message = (
            f"Within the KL budget of {context.max_kl:g}, the final patch does not fix even its own rows."
        )
        return Verdict(Finding("over_budget", message, finding.evidence), selection)
    return Verdict(finding, selection)


def _fold_winner(context: Context, rows: list[Example], candidates: list[Candidate]) -> Candidate | None:
    if len(candidates) == 1 and candidates[0].kl_measured:
        return candidates[0] if candidates[0].kl <= context.allowance else None
    return SuccessiveHalving(context, rows).best(candidates)


def _out_of_fold(
    context: Context, folds: list[list[Example]], patches: list[Candidate | None]
) -> list[Outcome]:
    return [
        outcome
        for fold, patch in zip(folds, patches, strict=True)
        for outcome in (context.score(patch, fold, "Cross-validating") if patch else context.base(fold))
    ]


def _folds(rows: list[Example], seed: int) -> list[list[Example]]:
    """Balanced over groups, with the copies of a prompt kept together."""
    folds: list[list[Example]] = [[] for _ in range(SELECTION.folds)]
    homes: dict[str, int] = {}
    for example in sorted(interleaved(rows, seed), key=lambda example: example.row.group):
        folds[homes.setdefault(example.row.prompt.loose_key, len(homes) % len(folds))].append(example)
    return [fold for fold in folds if fold]


def _none_chosen(context: Context, selection: Selection) -> Finding:
    if any(candidate.acts for candidate in selection.candidates):
        return Finding("over_budget", f"No patch fits the KL budget of {context.max_kl:g}.")
    return Finding("chance", "No train row gives anything to learn from: the failures are all in other rows.")


def _budget_needed(context: Context, patches: list[Candidate], outcomes: list[Outcome]) -> str:
    context.measure(patches)
    kl = max(patch.kl for patch in patches)
    accuracy = sum(outcome.correct(context.match) for outcome in outcomes) / len(outcomes)
    return (
        f"No repair fits the KL budget of {context.max_kl:g}, of which {1 - SELECTION.headroom:.0%} is "
        f"kept as headroom for other text. A patch with a KL of {kl:.2g} would be one, with {accuracy:.0%} "
        f"of held-out rows right: it needs --max-kl {budget_for(kl):g}."
    )


def _with_cause(method: Method, finding: Finding, patch: Candidate | None, train: list[Example]) -> Finding:
    """The task is to blame only if a patch could learn its train rows, and that did not carry over."""
    if finding.reason != "no_mechanism":
        return finding
    if method.only_rescales:
        cause = "Gains only reweigh what the model can do already, and that was not enough."
        return replace(finding, reason="method_limit", message=f"{finding.message} {cause}")
    context = method.context
    if patch is None:
        return Finding("over_budget", f"No patch fits the KL budget of {context.max_kl:g}.", finding.evidence)
    rows = interleaved(train, context.seed)[: SELECTION.first_round]
    share = right_prompts(rows, context.score(patch, rows, "Scoring"), context.match).mean()
    if share < 0.5:
        cause = (
            f"It gets only {share:.0%} of its own train rows right. If those do not contradict each other, "
            "more --steps or a larger --rank or --max-kl may help."
        )
        return replace(finding, reason="chance", message=f"{finding.message} {cause}")
    return replace(finding, message=f"{finding.message} What it learns does not carry over to new rows.")
