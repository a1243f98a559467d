"""Study one failure: score every component, rank them two ways, sweep k and gain, and explain a row.

    python examples/study_a_failure.py [MODEL] [FOLDER]

The table of components needs pandas, which the `tables` extra installs.
"""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import rasteer

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
folder = Path(sys.argv[2] if len(sys.argv) > 2 else "rasteer-runs/study")
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)

rows = [
    {
        "prompt": f"#print the string {number}\nprint({'str(' * (depth - 1)}{number}",
        "answer": ")" * depth,
        "group": f"{depth}-paren",
    }
    for depth in (1, 2, 3)
    for number in range(100, 1000, 60)
]

# Which heads and neurons know the answer, and which outvote them?
diagnosis = rasteer.diagnose(model, rows, tokenizer=tokenizer, top=5, output=folder, force=True)
print(diagnosis)
diagnosis.save_figures(folder / "figures")

# A saved diagnosis opens and ranks again without the model.
strict = rasteer.load(folder).rerank(metric="precision", accuracy_threshold=0.9)
print(strict.to_frame()[["name", "generality", "precision", "recall"]].head())

# The paper's method: the top k heads, all at one gain.
sweep = rasteer.sweep(model, rows, tokenizer=tokenizer, k=(3, 10), gain=(1.5,), match="tokens")
print(sweep)
sweep.save_figures(folder / "figures")

# One row, split among the components that decide it.
explanation = rasteer.explain(model, "#print the string 160\nprint(str(160", "))", tokenizer=tokenizer, top=4)
print(explanation)
explanation.save_figures(folder / "figures")
