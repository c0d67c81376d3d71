"""Talks to a language model, and prints its tokens as they come.

    pip install transformers jinja2
    python examples/chat.py FOLDER                       # with model.onnx, and the tokenizer's files
    python examples/chat.py ORG/REPO --file onnx/model.onnx    # from the Hugging Face Hub

It reads a message from each line of standard input.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer, TextStreamer

import onnxops


class Conversation:
    """A stream, and the tokens that its caches hold."""

    def __init__(self, run: onnxops.Model) -> None:
        self.inputs, self.stream, self.tokens = run.inputs, run.stream(), list[int]()

    def logits_after(self, tokens: list[int]) -> np.ndarray:
        """Feeds only what is new. A chat template may rewrite earlier turns, and then it starts again."""
        if tokens[: len(self.tokens)] != self.tokens or len(tokens) == len(self.tokens):
            self.stream.reset()
            self.tokens = []
        positions = np.arange(len(self.tokens), len(tokens))[None]
        feeds = {"input_ids": [tokens[len(self.tokens) :]], "attention_mask": np.ones((1, len(tokens)), np.int64)}
        if info := self.inputs.get("position_ids"):  # a multimodal model has a row of them for each of three axes
            feeds["position_ids"] = positions if len(info.shape) == 2 else np.stack([positions] * 3)
        logits = self.stream({name: value for name, value in feeds.items() if name in self.inputs})["logits"]
        self.tokens = tokens[:]
        return logits[0, -1]


def sample(logits: np.ndarray, temperature: float, random: np.random.Generator) -> int:
    """Adding Gumbel noise and taking the largest draws from the softmax."""
    return int(np.argmax(logits + temperature * random.gumbel(size=logits.shape)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder, or a repository on the Hub")
    parser.add_argument("--file", default="model.onnx", help="the ONNX file in it")
    parser.add_argument("--temperature", type=float, default=0.3, help="0 always takes the likeliest token")
    parser.add_argument("--max-tokens", type=int, default=256, help="in one reply")
    parser.add_argument("--seed", type=int)
    args = parser.parse_args()

    source = Path(args.model, args.file) if Path(args.model).is_dir() else f"hf://{args.model}/{args.file}"
    conversation = Conversation(onnxops.load(source))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    random, messages = np.random.default_rng(args.seed), []
    print("Type a message, or Ctrl-D to end.", file=sys.stderr)
    for line in filter(str.strip, sys.stdin):
        messages.append({"role": "user", "content": line.strip()})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
        printer, reply = TextStreamer(tokenizer, skip_special_tokens=True), list[int]()
        while len(reply) < args.max_tokens:
            token = sample(conversation.logits_after(prompt + reply), args.temperature, random)
            if token in tokenizer.all_special_ids:  # the end of its turn
                break
            reply.append(token)
            printer.put(np.array([token]))
        printer.end()
        messages.append({"role": "assistant", "content": tokenizer.decode(reply)})


if __name__ == "__main__":
    try:
        main()
    except onnxops.OnnxError as error:
        sys.exit(str(error))
