import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests import talker, tiny


@pytest.fixture
def speaker(tmp_path):
    """Makes a random model that says little but the given words, each as one token, and sometimes ends its turn."""

    def make(words, ends_turns=True):
        tokenizer = talker.make_tokenizer(talker.published_template("qwen2_5"))
        tokenizer.add_tokens(words)
        shape = {**tiny.SHAPE, "vocab_size": 288, "tie_word_embeddings": False, "max_position_embeddings": 8192}
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **shape | {"bos_token_id": None}))
        liked = tokenizer.convert_tokens_to_ids([*words, *([tokenizer.eos_token] if ends_turns else [])])
        with torch.no_grad():  # One feature is large for every token, and so acts as a bias.
            model.model.embed_tokens.weight[:, 0] = 1
            model.lm_head.weight[:, 0] = 0
            model.lm_head.weight[liked, 0] = 10 / model.config.hidden_size**0.5
        model.save_pretrained(tmp_path / "speaker")
        tokenizer.save_pretrained(tmp_path / "speaker")
        return tmp_path / "speaker"

    return make
