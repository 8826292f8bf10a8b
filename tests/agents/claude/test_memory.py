import pytest

from agentstated.agents.claude.memory import auto_memory_directory, imports


def test_imports_are_found_in_prose_only():
    text = (
        b"@a.md and @../b.md#part, mail me@example.com\n- @~/c.md @/abs/d\\ e.md @a.md\n"
        b"`x @span.md` ``y ` @span2.md`` a stray ` @f.md\n\n````\n```\n@fenced.md\n````\n@g.md\n~~~\n@open.md"
    )
    expected = ["/w/p/a.md", "/w/b.md", "/h/c.md", "/abs/d e.md", "/w/p/f.md", "/w/p/g.md"]
    assert imports(text, "/w/p", "/h") == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ('"~/m/"', "/h/m"),
        ('"/m"', "/m"),
        ('"m"', None),
        ('"/"', None),
        ('"~/"', None),
        ("3", None),
        ('"', None),
    ],
)
def test_auto_memory_directory(value, expected):
    assert auto_memory_directory(b'{"autoMemoryDirectory": %s}' % value.encode(), "/h") == expected
