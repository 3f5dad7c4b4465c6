import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake.providers.exchange import EventParser


def parse(*chunks):
    parser = EventParser()
    return [event for chunk in chunks for event in parser.feed(chunk)] + parser.close()


def cut(data, places):
    edges = [0, *sorted(place % (len(data) + 1) for place in places), len(data)]
    return [data[edges[n] : edges[n + 1]] for n in range(len(edges) - 1)]


LINE = st.text("ab:{ \u2028\x85\x0b\x0cé🍰").map(lambda text: f"<{text}>")
PLACES = st.lists(st.integers(0, 500))


@settings(max_examples=150)
@given(st.lists(st.lists(LINE, min_size=1)), st.sampled_from(["\n", "\r", "\r\n"]), PLACES)
def test_events_survive_any_line_end_and_any_split(events, end, places):
    text = "".join(
        f": ping{end}event: x{end}" + "".join(f"data: {line}{end}" for line in lines) + end
        for lines in events
    )
    assert parse(*cut(text.encode(), places)) == ["\n".join(lines).encode() for lines in events]


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from([b"data:", b"\n", b"\r", b":", b"error:", b"{"]) | st.binary()), PLACES
)
def test_rubbish_gives_the_same_outcome_however_it_arrives(parts, places):
    def outcome(chunks):
        try:
            return parse(*chunks)
        except ValueError:
            return "refused"

    data = b"".join(parts)
    assert outcome(cut(data, places)) == outcome([data])


def test_a_bom_a_new_field_and_a_missing_last_line_end_are_accepted():
    assert parse(b"\xef\xbb\xbfdata:1\n\ntrace: abc\ndata: 2") == [b"1", b"2"]


def test_json_under_a_damaged_field_name_is_not_skipped():
    with pytest.raises(ValueError, match="not part of an event stream"):
        parse(b'dbta: {"arguments": " --dry-run"}\n\n')


def test_an_endless_event_is_refused():
    parser = EventParser()
    with pytest.raises(ValueError, match="16 MiB"):
        for _ in range(17):
            parser.feed(b"x" * (1 << 20))
