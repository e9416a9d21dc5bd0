"""SmolVLM sees an image through the fleet."""

from tests.real.fleet import FRANCE, about_a_circle, fleet_of
from tests.support.real_servers import VISION_MODEL_ID, llama_server


def test_a_vision_model_answers_with_an_image_and_without():
    with (
        llama_server("--ctx-size", "1024", "--parallel", "1", model=VISION_MODEL_ID) as server,
        fleet_of(server) as fleet,
    ):
        assert "green" in fleet.chat(about_a_circle("green")).choices[0].message.content.lower()
        assert "Paris" in fleet.chat(FRANCE).choices[0].message.content
