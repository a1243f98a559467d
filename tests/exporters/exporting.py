"""What the export tests share."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch
from plain import low_rank_patch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rasteer.patches.low_rank import LowRank
from rasteer.patches.patch import Patch

TOKENS = torch.arange(5, 365, 18)[None]
PARENS_PATCH = Path(__file__).parents[1] / "samples" / "gpt2-parens.patch.json"

# What a user would write, sharing no code with the exporter's own verification.
_RELOAD = """
import json, sys
import peft, torch, transformers

tokens, jobs, file = json.load(sys.stdin)
logits = {}
for name, (folder, adapter) in jobs.items():
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter)
    with torch.no_grad():
        logits[name] = model(input_ids=torch.tensor(tokens)).logits
assert "rasteer" not in sys.modules
torch.save(logits, file)
"""


def typed_patch(model, heads=None, neurons=None, **details):
    gains = {"heads": {"L1H1": 2.0, "L1H2": 0.25}, "neurons": {"L0N3": 3.0, "L0N9": 0.0, "L1N7": 0.5}}
    if heads is not None or neurons is not None:
        gains = {"heads": heads or {}, "neurons": neurons or {}}
    return Patch.from_dict({"format": 1, "model": {"name": str(model)}, **gains, **details})


def update_for(source, **gains):
    """An update of rank 3 on the first projection, 1 on the next two, and none on any other."""
    model = load(source)
    high, low = (
        low_rank_patch(model, rank, sites, **gains) for rank, sites in ((3, slice(0, 1)), (1, slice(1, 3)))
    )
    return replace(
        high, model={"name": str(source)}, update=LowRank(high.update.factors | low.update.factors)
    )


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def logits(model, patch=None):
    if patch is None:
        return model(input_ids=TOKENS).logits
    with patch.applied(model):
        return logits(model)


def logits_in_fresh_process(jobs, folder):
    """`jobs` maps names to (model, adapter or None)."""
    request = json.dumps([TOKENS.tolist(), jobs, folder / "logits.pt"], default=str)
    subprocess.run([sys.executable, "-c", _RELOAD], input=request, text=True, check=True)
    return torch.load(folder / "logits.pt")


def assert_holds_patch(exported, patched, base, tolerance=1e-4):
    assert (exported - patched).abs().max() < tolerance
    assert (exported - base).abs().max() > 10 * tolerance


def tensors_in(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def read_json(path):
    return json.loads(path.read_text())
