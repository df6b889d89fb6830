"""A stock vLLM server's routes over a transformers model, for tests that cannot wait for a real one."""

import base64
import contextlib
import io
import json
import threading
from pathlib import Path

import numpy as np
import torch

from tests.algorithms.literal import among, kept_by
from tests.servers import json_server
from tests.support import load_reference, routing_of


class StandInVLLM:
    def __init__(self, folder):
        self.folder = folder
        self.model = load_reference(folder)
        self.version = None
        self.device = "cpu"
        self.reloads_left = None
        """Once this reaches 0, the server claims to take new weights and keeps its old ones."""
        self.sample_error = 0.0
        """Added to the log-probs of samples, but not to those of probes."""
        self.context = self.model.config.max_position_embeddings
        self.returns_masks = False
        """As if it was started with --return-sampling-mask."""
        self.returns_routing = False
        """As if it was started with --enable-return-routed-experts."""
        self.options = {"logprobs_mode": "processed_logprobs", "max_logprobs": -1}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def serving(self):
        """Yields its URL."""
        with json_server(self._answer) as url:
            yield url

    def _answer(self, request):
        body = json.loads(request.body) if request.body else {}
        with self._lock:
            match request.path.partition("?")[0]:
                case "/version":
                    return 200, {"version": "0.32.0"}
                case "/server_info":
                    return 200, {"vllm_config": self._config()}
                case "/inference/v1/generate":
                    return (200, {"choices": [self._generate(body)]}) if self._takes(body) else (400, {})
                case "/collective_rpc":
                    self._reload(Path(body["kwargs"]["weights_path"]))
                case "/update_weight_version":
                    self.version = body["new_version"]
            return 200, {"weight_version": self.version}

    def _config(self):
        return {
            "model_config": {
                "model": str(self.folder),
                "max_model_len": self.context,
                **self.options,
                "return_sampling_mask": self.returns_masks,
                "dtype": "torch.float32",
                "skip_tokenizer_init": True,
            },
            "parallel_config": {f"{kind}_parallel_size": 1 for kind in ("data", "pipeline", "tensor")},
            "scheduler_config": {"policy": "priority"},
            "device_config": {"device": self.device},
            "weight_transfer_config": None,
            "aux_output_config": {"enable_return_routed_experts": self.returns_routing},
        }

    def _reload(self, folder):
        if self.reloads_left != 0:
            self.model = load_reference(folder)
        if self.reloads_left:
            self.reloads_left -= 1

    def _takes(self, body):
        if body and self.returns_masks:
            return body["sampling_params"]["temperature"] > 0 and body["sampling_params"]["top_k"] > 0
        return bool(body)

    @torch.no_grad()
    def _generate(self, body):
        options = body["sampling_params"]
        generator = torch.Generator().manual_seed(options["seed"])
        error = 0.0 if body["priority"] < 0 else self.sample_error
        tokens, logprobs, masks, reason = [], [], [], "length"
        while len(tokens) < options["max_tokens"] and reason == "length":
            output = self.model(torch.tensor([body["token_ids"] + tokens]), use_cache=False, logits_to_keep=1)
            scores = torch.log_softmax(output.logits[0, -1] / (options["temperature"] or 1), -1)
            if options["top_p"] < 1 or options["top_k"]:
                scores = among(scores, kept_by(scores[None], options["top_p"], options["top_k"])[0])
            masks.append(scores.isfinite().nonzero().flatten().tolist())
            token = (
                torch.multinomial(scores.exp(), 1, generator=generator) if options["temperature"] else scores.argmax()
            )
            tokens.append(token.item())
            logprobs.append(
                {"logprob": scores[token].item() + error, "top_logprobs": _top(scores, tokens[-1], options["logprobs"])}
            )
            reason = "stop" if tokens[-1] in options["stop_token_ids"] else "length"
        return {
            "token_ids": tokens,
            "logprobs": {"content": logprobs},
            "finish_reason": reason,
            "sampling_mask": masks if self.returns_masks else None,
            "routed_experts": self._routing(body["token_ids"] + tokens[:-1]) if self.returns_routing else None,
            "weight_versions": [{"version": self.version}],
        }

    def _routing(self, tokens):
        file = io.BytesIO()
        np.save(file, routing_of(self.model, tokens).astype(np.uint8))
        return base64.b64encode(file.getvalue()).decode()


def _top(scores, sampled, count):
    """vLLM puts the sampled token first, and cuts the list at `count`."""
    ranks = {sampled: int((scores >= scores[sampled]).sum())}
    ranks |= {token: rank for rank, token in enumerate(scores.topk(count).indices.tolist(), 1)}
    entries = [
        {"token_id": token, "logprob": max(scores[token].item(), -9999), "rank": rank} for token, rank in ranks.items()
    ]
    return entries[: max(count, 1)]
