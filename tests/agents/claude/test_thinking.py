import pytest

from agentstated.agents.claude.thinking import signed_spans


@pytest.mark.parametrize(
    ("block", "signed"),
    [
        (b'{"type":"thinking","thinking":"a } \\" b","signature":"c2ln"}', True),
        (b'{"signature": "c2ln", "thinking": "half \\ud83d \xff", "type": "thinking"}', True),
        (b'{"data":"c2ln","type":"redacted_thinking"}', True),
        (b'{"type":"thinking","thinking":"a","signature":""}', False),
        (b'{"type":"tool_use","input":{"type":"thinking","thinking":"a","signature":"c2ln"}}', False),
    ],
)
def test_only_signed_blocks_of_the_message_are_found(block, signed):
    line = b'{"message":{"content":[{"type":"text","text":"\\udc00"},%s]}}\r' % block
    assert [line[start:end] for start, end in signed_spans(line)] == ([block] if signed else [])
    assert signed_spans(line[:-2]) == []
