"""The rows of a comparison that make candidates, by name."""

from collections.abc import Callable
from functools import partial

from rasteer.baselines.caa import ActivationAddition
from rasteer.baselines.circuit import Circuit
from rasteer.baselines.few_shot import FewShot
from rasteer.baselines.guarded import GuardedIa3, GuardedLora
from rasteer.baselines.prompting import Instruction, Prefill
from rasteer.baselines.restricted import Restricted
from rasteer.baselines.scaling import RandomHeads, Ranked
from rasteer.baselines.unguarded import LoraPlain, LoraReplay
from rasteer.config.base import Config
from rasteer.config.baselines import RANK_ROWS
from rasteer.methods.base import Method
from rasteer.methods.context import Context
from rasteer.methods.registry import METHODS

ROWS: dict[str, Callable[[Context, Config], Method]] = {
    **METHODS,
    "lora": GuardedLora,
    "lora-plain": LoraPlain,
    "lora-replay": LoraReplay,
    "few-shot": FewShot,
    "instruction": Instruction,
    "prefill": Prefill,
    "ia3": GuardedIa3,
    # Its `rank` replaces the method's, whose options `compare` lacks.
    **{name: partial(Ranked, components=over, metric=by) for name, (over, by) in RANK_ROWS.items()},
    "circuit": Circuit,
    "random": RandomHeads,
    "caa": ActivationAddition,
    "restricted": Restricted,
}
