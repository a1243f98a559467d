import json
import subprocess
import sys

import pytest
from chat_shapes import MARKERS, SHAPES
from tiny import tiny_model, tiny_tokenizer

from rasteer import InputError, evaluate, harvest, workers
from rasteer.commands.harvest import writing
from rasteer.measure.accuracy import score_change
from rasteer.measure.examples import encode_rows
from rasteer.mending.edits import Unmended
from rasteer.mending.targets import targets_of
from rasteer.model.execution.runner import Runner
from rasteer.patches.change import Change
from rasteer.tasks import load_rule, load_task

CALLS = [f"print({'str(' * depth}{name}" for depth in range(3) for name in "abcd"]
WORDS = [f"{word} {number}" for word in ("red", "blue", "yes", "New") for number in range(6)]
NO_MODEL = "never-loaded"


def counts(result):
    return result.passing, result.failing, result.mended, result.sampled, result.unsolved


def begins_late_in_the_alphabet(output):
    return output.strip()[:1] > "g"


def test_mended_rows_are_cut_where_the_outputs_part(creature_of_habit):
    result = harvest(creature_of_habit, CALLS, "brackets", max_new_tokens=8)
    assert counts(result) == (4, 8, 8, 0, 0)
    for prompt, row in zip(CALLS, result.rows, strict=True):
        whole = prompt + ")" * prompt.count("(") + "\n"
        assert row["prompt"].startswith(prompt)
        assert whole.startswith(row["prompt"] + row["answer"])
        assert (row["prompt"] + row["answer"]).count(")") == prompt.count("(")
        assert row["group"] == ("passing" if prompt.count("(") == 2 else "failing")
        assert row["model_output"] == "))\n"
        assert "split" not in row
    assert evaluate(creature_of_habit, result.rows, split="all").groups == {"failing": 0, "passing": 1}


def test_chat_rows_end_in_a_partial_turn_and_can_ask_to_stop(creature_of_habit):
    result = harvest(creature_of_habit, ["a", "b", "c"], "json", chat=True, max_new_tokens=20)
    assert counts(result) == (1, 2, 2, 0, 0)
    _, unclosed, chatty = result.rows
    assert unclosed["messages"] == [
        {"role": "user", "content": "b"},
        {"role": "assistant", "content": '{"k": [2'},
    ]
    assert unclosed["answer"].startswith("]")
    assert (chatty["messages"][-1]["content"], chatty["answer"]) == ('{"k": [3]}', "<|end|>")
    assert evaluate(creature_of_habit, result.rows, split="all").groups == {"failing": 0, "passing": 1}


def test_a_partial_turn_is_extended_and_not_repeated(creature_of_habit):
    turns = [{"role": "user", "content": "b"}, {"role": "assistant", "content": '{"k":'}]
    (row,) = harvest(creature_of_habit, [{"messages": turns, "answer": "unused"}], "json").rows
    assert row["messages"] == [turns[0], {"role": "assistant", "content": '{"k": [2'}]


def test_a_partial_turn_is_judged_with_its_start_as_evaluate_judges_it(creature_of_habit):
    rows = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": '{"k":'}]}]
    rows = [row | {"answer": "unused"} for row in rows]
    assert evaluate(creature_of_habit, rows, validate="starts-with:{", split="all").accuracy == 1
    assert counts(harvest(creature_of_habit, rows, "starts-with:{")) == (1, 0, 0, 0, 0)


def test_an_output_that_was_only_cut_off_is_not_mended(creature_of_habit, caplog):
    result = harvest(creature_of_habit, ["z = [1,", "f(a[0"], "brackets", max_new_tokens=6)
    assert (*counts(result), result.cut_off) == (0, 2, 1, 0, 1, 1)
    assert [row["prompt"] for row in result.rows] == ["f(a[0"]
    assert "--max-new-tokens" in caplog.text


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize("chat", [False, True])
def test_sampled_rows_score_as_their_outputs_were_judged(sentencepiece, chat):
    tokenizer = tiny_tokenizer(sentencepiece=sentencepiece)
    model = tiny_model("llama", vocab_size=len(tokenizer)), tokenizer
    result = harvest(model, WORDS, lambda text: len(text) % 2 == 0, chat=chat, max_new_tokens=4, samples=4)
    assert result.mended + result.sampled > 0
    assert result.failing == result.mended + result.sampled + result.unsolved == len(WORDS) - result.passing
    assert evaluate(model, result.rows, split="all").groups == {"failing": 0, "passing": 1}
    # A rule does not see the space that a template puts before a reply.
    judged = (row.get("passing_output", "").lstrip(" " * chat) for row in result.rows)
    assert all(len(text) % 2 == 0 for text in judged)


def test_sampling_finds_a_mistake_that_comes_late(creature_of_habit):
    result = harvest(
        creature_of_habit,
        ["z = [1,"],
        lambda text: "5" not in text,
        max_new_tokens=16,
        samples=24,
        temperature=3,
    )
    (row,) = result.rows
    assert row["prompt"].startswith("z = [1, 2, 3, 4")
    assert "5" not in row["prompt"] + row["answer"]
    assert row["group"] == "failing"


def test_a_seed_fixes_the_rows(tmp_path, monkeypatch):
    def rows(seed, cache):
        monkeypatch.setenv("RASTEER_CACHE", str(tmp_path / cache))
        model = tiny_model(), tiny_tokenizer()
        return harvest(model, WORDS, begins_late_in_the_alphabet, max_new_tokens=3, samples=2, seed=seed).rows

    assert rows(0, "one") == rows(0, "two") != rows(1, "one")


def test_repeated_prompts_give_one_row_so_none_is_in_two_splits(creature_of_habit):
    result = harvest(creature_of_habit, CALLS * 2, "brackets", max_new_tokens=8)
    task = load_task(result.rows)
    assert result.prompts == len({row.prompt.key for row in task.rows}) == len(task.rows) == len(CALLS)


def test_an_interrupted_run_resumes_and_writes_nothing_meanwhile(creature_of_habit, tmp_path, monkeypatch):
    asked, generate = [], writing.generate_tokens

    def interrupted_once(runner, prompts, *arguments, **options):
        asked.append(prompts)
        if len(asked) == 3:
            raise KeyboardInterrupt
        return generate(runner, prompts, *arguments, **options)

    monkeypatch.setattr(writing, "STAGE_SIZE", 4)
    monkeypatch.setattr(writing, "generate_tokens", interrupted_once)
    file = tmp_path / "out" / "rows.jsonl"
    with pytest.raises(KeyboardInterrupt):
        harvest(creature_of_habit, CALLS, "brackets", output=file, max_new_tokens=8)
    assert not file.parent.exists()
    result = harvest(creature_of_habit, CALLS, "brackets", output=file, max_new_tokens=8)
    assert [asked.count(stage) for stage in asked[:3]] == [1, 1, 2]
    assert [json.loads(line) for line in file.read_text().splitlines()] == result.rows


def test_a_changed_rule_or_a_damaged_cache_is_not_trusted(creature_of_habit, tmp_path):
    def passing(verdict):
        return harvest(creature_of_habit, CALLS, lambda text: verdict, max_new_tokens=3, samples=0).passing

    assert (passing(True), passing(False)) == (12, 0)
    for entry in (tmp_path / "cache" / "harvest").glob("*"):
        if not entry.suffix:
            entry.write_text("[]")
    assert passing(True) == 12


def test_no_rows_means_no_file_and_a_warning(creature_of_habit, tmp_path, caplog):
    file = tmp_path / "rows.jsonl"
    result = harvest(creature_of_habit, CALLS, "regex:^never$", output=file, max_new_tokens=3, samples=1)
    assert (result.unsolved, result.rows, result.output, file.exists()) == (12, [], None, False)
    assert "no file is written" in caplog.text


def test_files_are_replaced_only_with_force_and_the_prompts_never(creature_of_habit, tmp_path):
    prompts, file, link = tmp_path / "prompts.txt", tmp_path / "[b]rows.jsonl", tmp_path / "link"
    prompts.write_text("\n".join(CALLS))
    file.write_text("mine")
    link.symlink_to(prompts)
    refusals = {file: "--force", tmp_path: "folder", prompts / "rows.jsonl": "not a writable folder"}
    for output, message in refusals.items():
        with pytest.raises(InputError, match=message):
            harvest(NO_MODEL, prompts, "brackets", output=output)
    for output in (prompts, link):
        with pytest.raises(InputError, match="file of prompts"):
            harvest(NO_MODEL, prompts, "brackets", output=output, force=True)
    assert file.read_text() == "mine"
    result = harvest(creature_of_habit, prompts, "brackets", output=file, force=True, max_new_tokens=8)
    assert len(load_task(file).rows) == result.to_dict()["rows"] == 12
    assert json.loads(json.dumps(result.to_dict()))["output"] == str(file)
    assert "[b]rows.jsonl" in repr(result).replace("\n", "")


def test_only_the_first_process_writes(creature_of_habit, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "is_first", lambda: False)
    assert harvest(creature_of_habit, CALLS, "brackets", output=tmp_path / "r.jsonl", max_new_tokens=8).rows
    assert not (tmp_path / "r.jsonl").exists()


@pytest.mark.parametrize(
    ("prompts", "rule", "options", "message"),
    [
        (CALLS, "bracket", {}, "not a rule"),
        ([], "json", {}, "no rows"),
        ("missing.txt", "json", {}, "no such file"),
        (CALLS, "json", {"system": "Be brief."}, "needs --chat"),
        ([{"prompt": "a", "system": "b"}], "json", {"system": "c"}, "system turn of its own"),
        (CALLS, "json", {"samples": -1}, "samples"),
        (CALLS, "json", {"temperature": float("nan")}, "temperature"),
        (CALLS, "json", {"max_new_tokens": 0}, "max-new-tokens"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(prompts, rule, options, message):
    with pytest.raises(InputError, match=message):
        harvest(NO_MODEL, prompts, rule, **options)


def test_a_prompt_past_the_context_is_refused_by_name(creature_of_habit, tmp_path):
    file = tmp_path / "prompts.txt"
    file.write_text("f(\n" + "z " * 300)
    with pytest.raises(InputError, match=r"line 2 needs .* tokens"):
        harvest(creature_of_habit, file, "brackets")


def test_importing_the_commands_imports_no_torch():
    code = (
        "import sys; from rasteer import check, harvest; "
        "import rasteer.commands.check.display, rasteer.commands.harvest.display"
    )
    assert subprocess.run([sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)"]).returncode == 0


@pytest.mark.parametrize("name", ["own end of turn", "space before", "open thought"])
def test_chat_rows_are_never_taken_for_whole_replies_and_stop_as_the_template_does(name):
    tokenizer = tiny_tokenizer(chat_template=SHAPES[name].source)
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    model = tiny_model("llama", vocab_size=len(tokenizer)), tokenizer
    result = harvest(
        model, WORDS, lambda text: len(text) == 1, mend=lambda text: text[:1], chat=True, max_new_tokens=3
    )
    assert result.mended > 0
    assert all(row["messages"][-1]["role"] == "assistant" for row in result.rows)
    assert all(row["answer"].endswith(SHAPES[name].end) for row in result.rows if row["group"] == "failing")
    assert evaluate(model, result.rows, split="all").groups["failing"] == 0


def test_a_harvest_takes_columns_several_rules_and_a_mend_and_shows_its_rows(creature_of_habit):
    prompts = [{"prompt": name, "digit": digit} for name, digit in zip("abc", "123", strict=True)]
    rules = ["json-only", lambda output, digit: digit in output]
    result = harvest(creature_of_habit, prompts, rules, chat=True, samples=0)
    assert [row.get("passing_output") for row in result.rows] == [None, '{"k": [2]}', '{"k": [3]}']
    assert '{"k": [3]} yes' in repr(result)
    result = harvest(creature_of_habit, prompts, rules, chat=True, mend=lambda output, digit: f"[{digit}]")
    assert [row.get("passing_output") for row in result.rows] == [None, "[2]", "[3]"]


def test_repair_and_harvest_mend_alike_and_leave_out_the_same_rows(creature_of_habit, caplog):
    rows = load_task(["a", "b", "c"], chat=True, answers=False).rows
    runner = Runner(*creature_of_habit)
    examples = encode_rows(
        runner.encoder, rows, rule=load_rule(["json-only", "not-contains:3"]), max_new_tokens=16
    )
    outcomes = score_change(runner, examples, Change(), "Scoring")
    assert list(targets_of(examples, outcomes)) == ['{"k": [1]}', '{"k": [2]}', Unmended.NO_EDIT]
    result = harvest(creature_of_habit, ["a", "b", "c"], ["json-only", "not-contains:3"], chat=True)
    assert [row.get("passing_output") for row in result.rows] == [None, '{"k": [2]}']
    assert "Left out 1 of 2 failing replies" in caplog.text
