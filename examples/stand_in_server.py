"""A stand-in for vLLM or SGLang, for grpo.py: a stock transformers model behind HTTP, on loopback only.

python examples/stand_in_server.py MODEL DTYPE

It prints its port, and serves one request at a time until its standard input closes.
"""

import base64
import io
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import safetensors.torch
import torch
import transformers

import moe_comm as mc


class Engine:
    """Each public method is a path of the server, and maps the body of a request to that of the reply."""

    def __init__(self, name: str, dtype: str) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        self.received: dict[str, torch.Tensor] = {}

    def add_weights(self, body: bytes) -> bytes:
        self.received |= {name: tensor.to(self.model.dtype) for name, tensor in safetensors.torch.load(body).items()}
        return b""

    def finish_update(self, body: bytes) -> bytes:
        """Builds the model from nothing but what it was sent, by the loader that reads published files."""
        old, weights, self.received = self.model, self.received, {}
        options = {"config": old.config, "state_dict": weights, "dtype": old.dtype, "output_loading_info": True}
        model, problems = type(old).from_pretrained(None, **options)
        if any(problems.values()):
            raise ValueError(f"the weights do not fit the model: {problems}")
        self.model = model
        return b""

    @torch.no_grad()
    def logits(self, body: bytes) -> bytes:
        return safetensors.torch.save({"logits": self.model(torch.tensor([json.loads(body)])).logits[0].float()})

    def generate(self, body: bytes) -> bytes:
        request = json.loads(body)
        prompts, end = request["prompts"], request["end"]
        width = max(map(len, prompts))
        ids = torch.tensor([[end] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
        stopping = {"max_new_tokens": request["max_tokens"], "eos_token_id": end, "pad_token_id": end}
        torch.manual_seed(request["seed"])
        with mc.record_routes(self.model) as recorded:
            out = self.model.generate(
                ids, attention_mask=mask, **sampling, **stopping, output_logits=True, return_dict_in_generate=True
            )
        new = out.sequences[:, width:]
        logprobs = torch.stack(out.logits, 1).float().log_softmax(2).gather(2, new[:, :, None]).squeeze(2)
        completions = [row[: row.index(end) + 1] if end in row else row for row in new.tolist()]
        lengths = [len(prompt) + len(completion) for prompt, completion in zip(prompts, completions, strict=True)]
        reply = {
            "completion_ids": completions,
            "logprobs": [row[: len(tokens)] for row, tokens in zip(logprobs.tolist(), completions, strict=True)],
            "routed_experts": [as_vllm_sends(routes) for routes in mc.split_routes(self.model, recorded, lengths)],
        }
        return json.dumps(reply).encode()


def as_vllm_sends(routes: np.ndarray) -> str:
    """Returns a base64 .npy of unsigned integers, in which dense layers have zeros."""
    np.save(file := io.BytesIO(), routes.clip(min=0).astype(np.uint16))
    return base64.b64encode(file.getvalue()).decode()


def serve(engine: Engine) -> HTTPServer:
    paths = {f"/{name}": getattr(engine, name) for name in ("add_weights", "finish_update", "logits", "generate")}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            if self.path not in paths:
                return self.send_error(404)
            reply = paths[self.path](self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_: object) -> None:
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    print(serve(Engine(*sys.argv[1:])).server_port, flush=True)
    sys.stdin.read()
