import pytest
from tiny import tiny_model, tiny_tokenizer

from rasteer.baselines.bench import Bench, TimedGuard
from rasteer.baselines.ledger import Ledger
from rasteer.measure.examples import encode_rows
from rasteer.model.runner import Runner
from rasteer.tasks import load_task


@pytest.fixture
def rows():
    splits = ["train"] * 6 + ["dev"] * 3 + ["test"] * 3
    return [
        {"prompt": f"print({'str(' * (depth - 1)}{100 + number}", "answer": ")" * depth, "split": split}
        for depth in (1, 2, 3)
        for number, split in enumerate(splits)
    ]


@pytest.fixture
def bench_of(rows):
    def build(family="gpt2", task=rows, max_kl=1.0):
        runner = Runner(tiny_model(family).requires_grad_(False), tiny_tokenizer(), family)
        train, dev = (encode_rows(runner.encoder, load_task(task).split(split)) for split in ("train", "dev"))
        return Bench(
            TimedGuard(runner, tokens=200, ledger=Ledger(runner.key)), train, dev, [], "tokens", max_kl
        )

    return build
