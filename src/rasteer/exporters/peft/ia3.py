"""An IA3 adapter for peft: the gains themselves, one for each input of a projection."""

from pathlib import Path

import torch

from rasteer.exporters.formats import Written
from rasteer.exporters.peft.adapter import target_name, write_adapter
from rasteer.exporters.plan import Plan


def write(plan: Plan, draft: Path) -> Written:
    # peft scales the input only of the modules that it takes for feed-forward ones, and else the output.
    targets = [target_name(plan, edit.path) for edit in plan.edits]
    settings = {"peft_type": "IA3", "feedforward_modules": targets}
    tensors = {f"{edit.path}.ia3_l": edit.gains[None] for edit in plan.edits}
    return write_adapter(plan, draft, "an IA3 adapter", settings, tensors, plan.asked_dtype or torch.float32)
