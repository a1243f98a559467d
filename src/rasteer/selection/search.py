"""Finding a method's best patch, with the evidence of its gain. `verdict.py` decides whether to ship it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rasteer.config.selection import SELECTION
from rasteer.config.shared import Criteria
from rasteer.errors import log
from rasteer.measure.accuracy import Outcome
from rasteer.measure.examples import Example
from rasteer.measure.statistics import changes, share_right
from rasteer.methods.base import Method
from rasteer.methods.context import Candidate, Context, interleaved
from rasteer.patches.change import Change
from rasteer.progress import heading
from rasteer.selection.budget import Selection, best_over_budget, budget_for, select
from rasteer.selection.copies import Copies
from rasteer.selection.coverage import has_one_answer
from rasteer.selection.evidence import Finding, HeldOut, NoRepair, right_prompts
from rasteer.selection.halving import SuccessiveHalving


@dataclass(frozen=True)
class Search:
    """If the finding has no reason, the selection's chosen candidate goes on to be measured."""

    finding: Finding
    selection: Selection = field(default_factory=lambda: Selection([]))


def search_patch(method: Method, criteria: Criteria, has_test: bool) -> Search:
    """Beside traffic there are no folds: the rows are trained on once, and the log proves the patch."""
    context = method.context
    rows = context.train + context.dev
    if not _errors(context, context.dev) and not _errors(context, context.train):
        message = f"The model already gets all {len(rows):,} train and dev rows right."
        return Search(Finding("nothing_to_repair", message))
    copies, few = Copies.among(rows), criteria.cross_validate_below
    unseen = copies.unseen(context.dev, context.train)
    # A small dev part with a handful of errors could not pass the test even if all were fixed.
    is_weak = copies.count(unseen) < few and _errors(context, unseen, copies) < SELECTION.fewest_errors
    if unseen and not is_weak and copies.count(rows) >= few:
        search = _on_dev(method, criteria, copies)
    elif not context.traffic and _is_worth_folds(
        _held_out(context, criteria, "cross-validation", rows, copies)
    ):
        search = _cross_validated(method, criteria, copies, rows if has_test else context.train)
    else:
        search = _trained_once(method, criteria)
    return _unless_forgotten(context, search)


def _is_worth_folds(held_out: HeldOut) -> bool:
    """Folds of a handful of rows would turn most true repairs down, and could not make one fit to ship."""
    is_handful = Copies().count(held_out.rows) < SELECTION.fewest_errors
    return not is_handful and len(held_out.clusters) > 1 and held_out.could_pass()


def proved_on_test(
    context: Context, criteria: Criteria, finding: Finding, test: list[Example], change: Change
) -> Finding:
    """A patch that was trained on all other rows can still be proved by the test rows, if they suffice."""
    learnt = context.train + context.dev
    copies = Copies.among(learnt + test)
    rows = copies.unseen(test, learnt)
    if not (rows and finding.evidence and finding.evidence["basis"] == "train"):
        return finding
    held_out = _held_out(context, criteria, "test", rows, copies)
    on_test = held_out.test(context.outcomes(change, rows, "Scoring"), 1)
    return finding if on_test.reason else on_test


def _unless_forgotten(context: Context, search: Search) -> Search:
    """An earlier update that is trained further can be squeezed into the budget at its own task's cost."""
    chosen = search.selection.chosen
    if search.finding.reason or not (chosen and isinstance(chosen.change, Change) and chosen.change.revises):
        return search
    for rows in context.earlier_tasks:
        outcomes = context.score(chosen, rows, "Scoring an earlier task")
        # By any measure, since that task may have had another than this one.
        lost = sum(not (outcome.correct("text") or outcome.correct("tokens")) for outcome in outcomes)
        if lost >= SELECTION.fewest_rows_lost and lost > SELECTION.largest_group_loss * len(rows):
            budget = budget_for(max(2 * context.earlier_kl, context.max_kl))
            message = (
                f"Within the KL budget of {context.max_kl:g}, the patch would break {lost} of {len(rows)} "
                f"rows of an earlier repair, whose own KL is {context.earlier_kl:.2g}. "
                f"Try --max-kl {budget:g}."
            )
            return replace(search, finding=Finding("over_budget", message, search.finding.evidence))
    return search


def choose_on_dev(method: Method) -> tuple[SuccessiveHalving, Selection]:
    """The one way in which `repair` and `compare` choose among a method's candidates."""
    context = method.context
    fresh_dev = Copies().unseen(context.dev, context.train)
    halving = SuccessiveHalving(context, fresh_dev or context.dev)
    varied = _errors(context, context.dev) >= SELECTION.errors_to_choose_by
    return halving, select(halving, method.propose(context.train, varied))


def _errors(context: Context, rows: Sequence[Example], copies: Copies | None = None) -> int:
    """How many prompts, or clusters of `copies`, have a row that the base model gets wrong."""
    return (copies or Copies()).count(context.wrong(rows))


def _held_out(
    context: Context, criteria: Criteria, basis: str, rows: Sequence[Example], copies: Copies
) -> HeldOut:
    # Beside traffic, always giving the failures' one answer shows as changed replies, and needs no test here.
    wrong = context.wrong(context.train + context.dev) if context.traffic else []
    one_answer = has_one_answer(context) or len({example.label for example in wrong}) == 1
    return HeldOut(criteria, context.match, basis, rows, context.base(rows), one_answer, copies)


def _on_dev(method: Method, criteria: Criteria, copies: Copies) -> Search:
    context, (halving, selection) = method.context, choose_on_dev(method)
    held_out = _held_out(context, criteria, "dev", copies.unseen(halving.rows, context.train), copies)

    def test(candidate: Candidate) -> Finding:
        halving.run(candidate)
        outcomes = context.score(candidate, held_out.rows, "Scoring")
        return held_out.test(outcomes, sum(bool(tried.outcomes) for tried in selection.candidates))

    finding = test(selection.chosen) if selection.chosen else _none_chosen(context, selection)
    if finding.reason is None:
        return Search(finding, selection)
    if _share_learnt(context, selection.chosen, context.train) < SELECTION.learnt_share:
        selection.candidates.extend(method.beyond_budget(context.train))
    costly = best_over_budget(halving, selection.candidates)
    if costly and test(costly).reason is None:
        message = _budget_needed(context, [costly], costly.outcomes)
        finding = Finding("over_budget", message, finding.evidence)
    return Search(_with_cause(method, finding, selection.chosen, context.train), selection)


def _trained_once(method: Method, criteria: Criteria) -> Search:
    """The patch must fix most of its own rows. Its evidence has the basis "train", which `ship` looks for."""
    context = method.context
    log.info("No rows are held out to test the patch, so it is trained once, on all train and dev rows.")
    halving = SuccessiveHalving(context, context.train + context.dev)
    selection = select(halving, method.propose(context.train + context.dev, False))
    if selection.chosen is None:
        return Search(_none_chosen(context, selection), selection)
    rows, outcomes = halving.rows, selection.chosen.outcomes
    evidence = _held_out(context, criteria, "train", rows, Copies()).test(outcomes, 1).evidence
    assert evidence
    evidence["p_value"] = 1.0
    fixed, broken, errors = evidence["fixed"], evidence["broken"], evidence["errors"]
    is_learnt = fixed - broken > errors / 2
    if context.traffic and not context.has_rules:
        # Prose may be right in other words than the row's, which only a judge can tell.
        pairs = zip(context.base(rows), outcomes, strict=True)
        moved = sum(old.said != new.said and not old.correct(context.match) for old, new in pairs)
        is_learnt |= moved > max(broken, errors / 2)
    if is_learnt:
        return Search(Finding(None, "", evidence), selection)
    message = (
        f"Within the KL budget of {context.max_kl:g}, the patch fixes only {fixed} of the {errors} failures "
        f"that it was trained on, and breaks {broken} other rows."
    )
    if len({(example.row.prompt.loose_key, example.label) for example in rows}) > Copies().count(rows):
        return Search(Finding("chance", f"{message} Some rows contradict each other.", evidence), selection)
    reason: NoRepair = (
        "method_limit" if method.only_rescales else "chance" if broken > fixed / 2 else "over_budget"
    )
    return Search(Finding(reason, message, evidence), selection)


@dataclass
class _Folds:
    """Cross-validation, a fold at a time. The lists hold an entry for each fold that has been trained."""

    method: Method
    folds: list[list[Example]]
    proposed: list[list[Candidate]] = field(default_factory=list)
    winners: list[Candidate | None] = field(default_factory=list)

    def rows(self, count: int) -> list[Example]:
        return [example for fold in self.folds[:count] for example in fold]

    def train_rows(self, index: int) -> list[Example]:
        return [example for other, fold in enumerate(self.folds) if other != index for example in fold]

    def train_next(self) -> None:
        context, rows = self.method.context, self.train_rows(len(self.winners))
        self.proposed.append(self.method.propose(rows, False))
        self.winners.append(_fold_winner(context, rows, self.proposed[-1]))

    def over_budget(self) -> list[Candidate | None]:
        """Each fold's best candidate over the budget, or else its winner. Nothing is trained for them."""
        return [
            best_over_budget(SuccessiveHalving(self.method.context, self.train_rows(at)), proposed) or winner
            for at, (proposed, winner) in enumerate(zip(self.proposed, self.winners, strict=True))
        ]

    def outcomes(self, patches: list[Candidate | None]) -> list[Outcome]:
        """Of each patch, on the fold that it was not trained on."""
        context = self.method.context
        return [
            outcome
            for fold, patch in zip(self.folds, patches, strict=False)
            for outcome in (context.score(patch, fold, "Cross-validating") if patch else context.base(fold))
        ]

    def may_pass_early(self) -> bool:
        """Only if the model fails every row of the folds to come, which then have nothing to break."""
        context, done = self.method.context, len(self.winners)
        later = [example for fold in self.folds[done:] for example in fold]
        if not (self.method.stops_early and later and done <= SELECTION.interim_looks):
            return False
        return not any(outcome.correct(context.match) for outcome in context.base(later))


def _cross_validated(method: Method, criteria: Criteria, copies: Copies, final: list[Example]) -> Search:
    context, alpha_left = method.context, criteria.alpha
    wanted = SELECTION.costly_folds if method.stops_early else SELECTION.folds
    folds = _Folds(method, stratified_group_folds(context, copies, wanted))
    count = len(folds.folds)
    log.info("There are few rows, so the patch is cross-validated over %d folds.", count)

    def held_out(fold_count: int, alpha: float) -> HeldOut:
        rows = folds.rows(fold_count)
        return _held_out(context, criteria.replace(alpha=alpha), "cross-validation", rows, copies)

    for done in range(1, count + 1):
        with heading(f"Fold {done} of {count}"):
            folds.train_next()
            outcomes = folds.outcomes(folds.winners)
        is_interim = folds.may_pass_early()
        alpha = SELECTION.interim_alpha_share * criteria.alpha if is_interim else alpha_left
        finding = held_out(done, alpha).test(outcomes, 1)
        if finding.reason is None and (is_interim or done == count):
            with heading("All rows"):
                return _final_patch(method, criteria, final, finding)
        alpha_left -= alpha * is_interim
        whole = held_out(count, alpha_left)
        may_pass = whole.could_pass(outcomes) or whole.could_pass(folds.outcomes(folds.over_budget()))
        if finding.reason and not may_pass:
            break
    if message := _budget_in_folds(folds, whole):
        return Search(Finding("over_budget", message, finding.evidence))
    return Search(_with_cause(method, finding, folds.winners[0], folds.train_rows(0)))


def _budget_in_folds(folds: _Folds, whole: HeldOut) -> str | None:
    """A message if the budget is to blame. Only a first fold that learnt little is trained again."""
    method, context, costly = folds.method, folds.method.context, folds.over_budget()
    if costly != folds.winners and whole.could_pass(outcomes := folds.outcomes(costly)):
        return _budget_needed(context, list(filter(None, costly)), outcomes)
    rows = folds.train_rows(0)
    if _share_learnt(context, folds.winners[0], rows) >= SELECTION.learnt_share:
        return None
    for candidate in method.beyond_budget(rows):
        outcomes = folds.outcomes([candidate])
        first_fold = replace(whole, rows=folds.rows(1), before=context.base(folds.rows(1)))
        if first_fold.test(outcomes, 1).reason is None or all(o.correct(context.match) for o in outcomes):
            return _budget_needed(context, [candidate], outcomes)
    return None


def _final_patch(method: Method, criteria: Criteria, rows: list[Example], finding: Finding) -> Search:
    """The folds vouch for the method alone. The final patch may be weakened, so it must fix its own rows."""
    context, halving = method.context, SuccessiveHalving(method.context, rows)
    selection = select(halving, method.propose(rows, False))
    if selection.chosen is None:
        return Search(replace(_none_chosen(context, selection), evidence=finding.evidence), selection)
    fixed, broken = changes(context.base(halving.rows), selection.chosen.outcomes, context.match)
    if fixed - broken < criteria.min_error_drop * _errors(context, rows):
        budget = f"the KL budget of {context.max_kl:g}"
        message = f"Within {budget}, the final patch does not fix even its own rows."
        return Search(Finding("over_budget", message, finding.evidence), selection)
    return Search(finding, selection)


def _fold_winner(context: Context, rows: list[Example], candidates: list[Candidate]) -> Candidate | None:
    if len(candidates) == 1 and candidates[0].kl_measured:
        return candidates[0] if candidates[0].kl <= context.allowance else None
    return SuccessiveHalving(context, rows).best(candidates)


def stratified_group_folds(context: Context, copies: Copies, count: int) -> list[list[Example]]:
    """Folds, balanced over groups, with near-copies kept together."""
    folds: list[list[Example]] = [[] for _ in range(count)]
    fold_of: dict[str, int] = {}
    for example in sorted(interleaved(context.train + context.dev, context.seed), key=lambda e: e.row.group):
        folds[fold_of.setdefault(copies.key(example), len(fold_of) % count)].append(example)
    return [fold for fold in folds if fold]


def _none_chosen(context: Context, selection: Selection) -> Finding:
    if kls := [candidate.kl for candidate in selection.candidates if candidate.acts]:
        mildest = f" The mildest candidate has a KL of about {min(kls):.2g}." * math.isfinite(min(kls))
        return Finding("over_budget", f"No patch fits the KL budget of {context.max_kl:g}.{mildest}")
    return Finding("chance", "No train row gives anything to learn from: the failures are all in other rows.")


def _budget_needed(context: Context, patches: list[Candidate], outcomes: list[Outcome]) -> str:
    context.measure(patches)
    kl = max(patch.kl for patch in patches)
    accuracy = share_right(outcomes, context.match)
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
    if (share := _share_learnt(context, patch, train)) < 0.5:
        cause = (
            f"It gets only {share:.0%} of its own train rows right. If those do not contradict each other, "
            "more --steps or a larger --rank or --max-kl may help."
        )
        return replace(finding, reason="chance", message=f"{finding.message} {cause}")
    return replace(finding, message=f"{finding.message} What it learns does not carry over to new rows.")


def _share_learnt(context: Context, patch: Candidate | None, train: list[Example]) -> float:
    if patch is None:
        return 0.0
    rows = interleaved(train, context.seed)[: SELECTION.first_round]
    outcomes = context.score(patch, rows, "Scoring")
    return float(right_prompts(Copies().grouped(rows), outcomes, context.match).mean())
