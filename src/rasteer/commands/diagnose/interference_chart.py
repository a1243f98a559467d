"""The votes of the model, of the heads that know better, and of what outvotes them: one dot for each row."""

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from rasteer.commands.diagnose.interference import NAMED, choice, heading
from rasteer.diagnosis.records import Interference, Voter
from rasteer.report import chart
from rasteer.report.chart import BLUE, FONT_SIZE, INK, MUTED, ORANGE, Chart
from rasteer.report.safety import figure_label


def votes_chart(found: Interference) -> Chart:
    lines = [(found.margin, "the model's"), *((head, "knows") for head in found.sound[:NAMED])]
    lines += [(voter, "outvotes" if found.sound else "pushes") for voter in found.outvoting]
    figure = chart.blank_figure(6.6, 0.7 + 0.62 * len(lines))
    for index, (voter, role) in enumerate(lines):
        axes = chart.styled(figure.add_subplot(len(lines), 1, index + 1), grid="")
        _draw_votes(axes, voter, found)
        name = f"{role} margin" if voter is found.margin else f"{voter.name} {role}"
        axes.set_ylabel(f"{name}\nAUC {voter.auc:.2f}", rotation=0, ha="right", va="center", color=INK)
    chart.legend(figure.axes[0])
    axes.set_xlabel(f"Vote for {figure_label(choice(found), 60)}, in logits")
    rows = [
        {"name": voter.name, "is_due": is_due, "vote": vote}
        for voter, _ in lines
        for is_due, vote in zip(found.is_due, voter.votes, strict=True)
    ]
    return Chart(figure, rows, heading(found))


def _draw_votes(axes: Axes, voter: Voter, found: Interference) -> None:
    """Each line has its own scale, since a head's vote may be a hundredth of an MLP's."""
    for is_right, colour, outcome in ((True, BLUE, "right"), (False, ORANGE, "wrong")):
        is_due = is_right == found.is_overused
        votes = [vote for vote, due in zip(voter.votes, found.is_due, strict=True) if due == is_due]
        label = f"{outcome}: the token is {'due' if is_due else 'not due'}"
        levels = [int(is_right)] * len(votes)
        axes.plot(votes, levels, "o", color=colour, alpha=0.6, markersize=5, markeredgewidth=0, label=label)
    axes.axvline(0, color=MUTED, linewidth=1)
    axes.set(ylim=(-0.8, 1.8), yticks=[])
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.tick_params(labelsize=FONT_SIZE - 2, pad=2)
