import pytest
import torch
from tiny import tiny_config, tiny_tokenizer
from transformers import AutoModelForCausalLM


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RASTEER_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def creature_of_habit():
    """A model that closes any call with two brackets, and whose chat replies and lists have fixed flaws."""
    tokenizer = tiny_tokenizer()
    texts = [f"print({'str(' * depth}{name}))\ny = 42\n" for depth in range(3) for name in "abcd"]
    texts += ["z = [1, 2, 3, 4, 5, 6, 7, 8, 9", "f(a[0), 1, 2, 3, 4, 5, 6, 7"]
    replies = {"a": '{"k": [1]}', "b": '{"k": [2}', "c": '{"k": [3]} yes'}
    texts += [f"<|start|>user\n{q}<|end|>\n<|start|>assistant\n{a}<|end|>" for q, a in replies.items()]
    rows = [tokenizer.encode(text) for text in texts]
    labels = torch.tensor([row + [-100] * (max(map(len, rows)) - len(row)) for row in rows])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(tiny_config("llama", initializer_range=0.1)).eval()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        model(input_ids=labels.clamp_min(0), labels=labels).loss.backward()
        optimizer.step()
    return model, tokenizer
