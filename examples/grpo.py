"""Teaches an MoE model to answer sums briefly, by TRL's GRPO, and replays the routes that a server took.

torchrun --nproc-per-node 2 examples/grpo.py --use_cpu

A stand-in server with a stock model generates, so all ranks must be on one machine. It is sent the weights after each
step. The script also takes every flag of TRL's GRPOConfig, such as --fsdp or --max_steps.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import datasets
import peft
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
import trl

import moe_comm as mc

TENSORS_IN_A_REQUEST = 8


class GRPOTrainer(mc.hf.ExpertParallelMixin, trl.GRPOTrainer):
    pass


class Server(transformers.TrainerCallback):
    """The trainer's side of the server. Every rank has one."""

    def __init__(self, port: int, probe: list[int], replays: bool) -> None:
        self.port, self.probe, self.replays = port, probe, replays

    def post(self, path: str, body: bytes = b"") -> bytes:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", path, body)
            return connection.getresponse().read()

    def roll_out(self, prompts: list[str], trainer: GRPOTrainer) -> dict[str, list]:
        """Generates. Since the reply has `routed_experts`, the trainer replays them."""
        prompt_ids = trainer.processing_class(prompts, add_special_tokens=False).input_ids
        args, step = trainer.args, trainer.state.global_step
        request = {
            "prompts": prompt_ids,
            "end": trainer.processing_class.eos_token_id,
            "max_tokens": args.max_completion_length,
            "seed": args.seed + step * args.world_size + args.process_index,
        }
        rollout = {"prompt_ids": prompt_ids, **json.loads(self.post("/generate", json.dumps(request).encode()))}
        with_routes, without = (mismatch(trainer, rollout, routes) for routes in (rollout["routed_experts"], None))
        if trainer.is_world_process_zero():
            print(f"step {step}: log-probabilities differ by {with_routes:.2e} with replay, and {without:.2e} without")
        if not self.replays:
            del rollout["routed_experts"]
        return rollout

    def update(self, args: trl.GRPOConfig, state: transformers.TrainerState, *_: object, **objects: object) -> None:
        """Sends the server the weights, with the adapters merged, and compares its logits with the trainer's."""
        model = objects["model"]
        weights = mc.hf.named_weights(model, dtype="model", device="cpu", first_rank_only=True)
        while some := dict(itertools.islice(weights, TENSORS_IN_A_REQUEST)):
            self.post("/add_weights", safetensors.torch.save(some))
        with torch.no_grad():
            ours = model(torch.tensor([self.probe], device=args.device), use_cache=False).logits[0].float().cpu()
        if state.is_world_process_zero:
            self.post("/finish_update")
            theirs = safetensors.torch.load(self.post("/logits", json.dumps(self.probe).encode()))["logits"]
            print(f"step {state.global_step}: logits differ by {(ours - theirs).abs().max() / ours.abs().max():.2e}")
        dist.barrier()  # No rank may ask for completions before the server has the new weights.

    on_train_begin = on_step_end = update


@torch.no_grad()
def mismatch(trainer: GRPOTrainer, rollout: dict[str, list], routes: list | None) -> float:
    """Returns how far the trainer's log-probabilities of the sampled tokens are from the server's, on average."""
    sequences = [[*a, *b] for a, b in zip(rollout["prompt_ids"], rollout["completion_ids"], strict=True)]
    batch = trainer.processing_class.pad({"input_ids": sequences}, padding_side="right", return_tensors="pt")
    batch = batch.to(trainer.args.device)
    with contextlib.nullcontext() if routes is None else mc.replay_routes(trainer.model, routes):
        logits = trainer.model(**batch, use_cache=False).logits
    ours = logits[:, :-1].float().log_softmax(2).gather(2, batch.input_ids[:, 1:, None]).squeeze(2).cpu()
    gaps = [
        row[len(prompt) - 1 :][: len(theirs)] - torch.tensor(theirs)
        for row, prompt, theirs in zip(ours, rollout["prompt_ids"], rollout["logprobs"], strict=True)
    ]
    return torch.cat(trainer.accelerator.gather_for_metrics(gaps, use_gather_object=True)).abs().mean().item()


@contextlib.contextmanager
def stand_in(args: argparse.Namespace) -> Iterator[int]:
    """Starts the server from the first rank, and yields its port on every rank."""
    with contextlib.ExitStack() as stack:
        line = [None]
        if dist.get_rank() == 0:
            command = [sys.executable, Path(__file__).with_name("stand_in_server.py"), args.model, args.server_dtype]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            line = [process.stdout.readline()]
        dist.broadcast_object_list(line)
        if not line[0]:
            raise RuntimeError("the server did not start, for the reason that it has printed")
        yield int(line[0])


def sums(tokenizer: transformers.PreTrainedTokenizerBase) -> datasets.Dataset:
    rows = []
    for a, b in itertools.product(range(11, 100, 7), repeat=2):
        prompt = f"What is {a} plus {b}, and how did you work it out?"
        if tokenizer.chat_template is not None:
            chat = [{"role": "system", "content": "You do sums."}, {"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        rows.append({"prompt": prompt, "answer": str(a + b)})
    return datasets.Dataset.from_list(rows)


def right_and_brief(completions: list[str], answer: list[str], **_: object) -> list[float]:
    return [(right in text) - len(text) / 200 for text, right in zip(completions, answer, strict=True)]


def train(training: trl.GRPOConfig, args: argparse.Namespace) -> None:
    if not dist.is_initialized():
        raise RuntimeError("start this script with torchrun, on 2 or more ranks")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    data = sums(tokenizer)
    model = mc.hf.from_pretrained(args.model, mc.Topology(), dtype=torch.float32)
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=args.lora, target_modules=["o_proj"], target_parameters=experts) if args.lora else None
    with stand_in(args) as port:
        server = Server(port, tokenizer(data[0]["prompt"]).input_ids, args.replay)
        trainer = GRPOTrainer(
            model,
            reward_funcs=right_and_brief,
            args=training,
            train_dataset=data,
            processing_class=tokenizer,
            peft_config=lora,
            rollout_func=server.roll_out,
            callbacks=[server],
        )
        trainer.train()


def parse_arguments() -> tuple[trl.GRPOConfig, argparse.Namespace]:
    parser = transformers.HfArgumentParser(trl.GRPOConfig, description=__doc__)
    add = parser.add_argument_group("this example").add_argument
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="an MoE model's name or folder")
    add("--lora", type=int, default=8, metavar="RANK", help="of the adapters; with 0, the whole model trains")
    add("--server-dtype", choices=["float32", "bfloat16"], default="float32", help="that the server computes in")
    add("--replay", action=argparse.BooleanOptionalAction, default=True, help="train on the server's routes")
    parser.set_defaults(output_dir="build/grpo", max_steps=3, learning_rate=2e-4, logging_steps=1, save_strategy="no")
    parser.set_defaults(per_device_train_batch_size=4, num_generations=4, max_completion_length=32)
    parser.set_defaults(bf16=False, disable_tqdm=True)
    return parser.parse_args_into_dataclasses()  # Building the config joins the process group.


if __name__ == "__main__":
    train(*parse_arguments())
    dist.destroy_process_group()
