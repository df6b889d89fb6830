import pytest

from tests.stand_in_vllm import StandInVLLM


@pytest.fixture
def server(tiny_model):
    """A stand-in for vLLM that serves the tiny OLMo 2."""
    stand_in = StandInVLLM(tiny_model("olmo2"))
    with stand_in.serving() as stand_in.url:
        yield stand_in
