"""What counts as the same content."""

import pytest

from rasteer.scoring.content import content_changed, content_kept, is_echo, share_missing, variety


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("It is **Lima**.", "it is Lima"),
        ("# Steps\n- Mix\n- Bake", "Steps. Mix. Bake."),
        ('```json\n{"a": [1, 2]}\n```', '{"a":[1,2]}'),
        ("{'a': True, b: [1, 2,", '{"a": true, "b": [1, 2]}'),
        ('{"a": 1, "b": "é"}', '{"b": "\\u00e9", "a": 1}'),
        ('{"answer": 12}', '{"answer": "12"}'),
        ("Nein.\nNicht benutzen.", '{"answer": "Nein.\\nNicht benutzen."}'),
    ],
)
def test_wrapping_and_layout_change_no_content(old, new):
    assert not content_changed(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("You asked about the lamp. No, do not use it.", "You asked about the lamp."),
        ("It is safe.", "It is not safe."),
        ("It is safe?", "It is safe."),
        ("It is -5.", "It is 5."),
        ("It is 1.5", "It is 15"),
        ("It is 6' long.", 'It is 6" long.'),
        ("a < b", "a > b"),
        ("👍", "👎"),
        ("दिन", "दान"),
        ("See [the form](https://example.com/a).", "See the form."),
        ('{"decision": "deny"}', '{"decision": "approve"}'),
        ('{"denied": true}', '{"approved": true}'),
        ('{"a": 1, "b": 2}', '{"b": 1, "a": 2}'),
        ('{"a": 1, "b": 2}', '{"a": 1}'),
        ('Do not send this: {"a": 1}', '{"a": 1}'),
        ("Lima.", ""),
    ],
)
def test_anything_else_may_have(old, new):
    assert content_changed(old, new)


@pytest.mark.parametrize(
    ("reply", "echoes"),
    [
        ("Is it good or bad?", True),
        ('{"answer": "is it good or bad"}', True),
        ("Answer in JSON: is it good or bad?", True),
        ("bad", False),
        ("It is good.", False),
    ],
)
def test_an_echo_only_repeats_the_request(reply, echoes):
    assert is_echo("Answer in JSON: is it good or bad?", reply) == echoes


def test_words_lost_words_kept_and_variety():
    assert share_missing("You asked. No, never.", "You asked.") == 0.5
    assert [content_kept("It is **Lima**.", new) for new in ("lima!", "It was Lima then", "")] == [1, 0.5, 0]
    assert variety(["Yes.", "yes", "No", "Maybe"]) == 0.75
