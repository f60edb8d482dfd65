"""A beam ends where a sampled answer of the same tokens would, with the same text."""

from hypothesis import given
from hypothesis import strategies as st

from bench.simulated import ByteTokenizer
from engine_worker.processing.text.output_processor import OutputProcessor
from gateway.requests.beam_search import Beams
from shared.outputs import Candidate
from shared.sampling import Sampling
from shared.wire import PreparedRequest

ENDS = frozenset(b"z")


@given(
    text=st.text("abcz", min_size=1, max_size=8),
    sampling=st.builds(
        Sampling,
        stop=st.lists(st.text("abc", min_size=1, max_size=3), max_size=2),
        stop_token_ids=st.sampled_from([[], [ord("c")]]),
        ignore_eos=st.booleans(),
        include_stop_str_in_output=st.booleans(),
    ),
)
def test_a_beam_stops_as_a_sample_does(text, sampling):
    processor = OutputProcessor(PreparedRequest([62], sampling, len(text)), ByteTokenizer(), ENDS)
    beams, sampled = Beams(1, 1.0, sampling, len(text), ENDS), ""
    for token in text.encode():
        sampled += processor.push(token)
        beams.advance([[Candidate(token, bytes([token]), False, -1.0, 1)]])
        if processor.stops.finish:
            break
    [beam] = [beam.output() for beam in beams.finished]
    assert (beam.text, beam.finish) == (sampled, processor.stops.finish)
