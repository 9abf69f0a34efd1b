"""Score flan-t5-small on BabyAI by the likelihood of each action, tune it, and score it again.

It needs `pip install transformers`. Run it as `python flan_t5.py`.
"""

import json
import random
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import torchgrid

ENV_ID, OPTIONS = "BabyAI-MixedTrainLocal-v0", {"kind": "goto", "num_dists": 0}
ACTIONS = ["turn left", "turn right", "go forward", "pick up", "drop", "toggle"]
PROMPTS = {"history": 0}


class Model:
    def __init__(self, name="google/flan-t5-small"):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.network = AutoModelForSeq2SeqLM.from_pretrained(name).eval()
        self.seconds = 0.0

    def tokens(self, texts):
        return self.tokenizer(texts, padding=True, return_tensors="pt")

    def log_likelihoods(self, prompts, answers):
        """Of each answer to its prompt, where each prompt has as many answers as another."""
        given, wanted = self.tokens(prompts), self.tokens(answers)
        read = self.network.get_encoder()(**given).last_hidden_state
        each = len(answers) // len(prompts)
        logits = self.network(
            encoder_outputs=(read.repeat_interleave(each, 0),),
            attention_mask=given.attention_mask.repeat_interleave(each, 0),
            decoder_input_ids=self.network.prepare_decoder_input_ids_from_labels(wanted.input_ids),
            use_cache=False,
        ).logits
        chosen = logits.log_softmax(2).gather(2, wanted.input_ids[..., None])[..., 0]
        return (chosen * wanted.attention_mask).sum(1)

    def ask(self, prompts):
        """Draw each action in proportion to its likelihood."""
        start, distinct = time.process_time(), [*dict.fromkeys(prompts)]
        scores = self.log_likelihoods(distinct, ACTIONS * len(distinct)).view(len(distinct), -1)
        drawn = scores[[*map(distinct.index, prompts)]].softmax(1).multinomial(1)
        self.seconds += time.process_time() - start
        return [ACTIONS[index] for index in drawn.view(-1)]

    def tune(self, pairs, updates):
        optimizer, dice = torch.optim.AdamW(self.network.parameters(), 5e-4), random.Random(0)
        for update in range(updates):
            optimizer.param_groups[0]["lr"] = 5e-4 * (1 - update / updates)
            prompts, answers = zip(*dice.choices(pairs, k=16), strict=True)
            loss = -self.log_likelihoods([*prompts], [*answers]).mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1)
            optimizer.step()
            yield loss.item()


def experiment(model, folder, episodes=128, chats=500, updates=150, max_steps=16):
    evaluator = torchgrid.Evaluator(ENV_ID, episodes, max_steps=max_steps, compile=False, **OPTIONS)
    guess = torchgrid.text_policy(lambda prompts: dice.choices(ACTIONS, k=len(prompts)))
    dice, policy = random.Random(0), torchgrid.text_policy(model.ask, batch_size=32, **PROMPTS)
    results, start = {"random play": evaluator.score(guess)}, time.process_time()
    results["before"] = evaluator.score(policy)
    results["share"] = 1 - model.seconds / (time.process_time() - start)
    results["calls"] = policy.asked / results["before"].per_episode["length"].sum().item()

    path = Path(folder, "chats.jsonl")
    torchgrid.write_chats(ENV_ID, chats, path, compile=False, **OPTIONS, **PROMPTS)
    lines = map(json.loads, path.read_text().splitlines())
    pairs = [[message["content"] for message in line["messages"]] for line in lines]
    results["losses"] = [*model.tune(pairs, updates)]
    return results | {"after": evaluator.score(policy), "evaluator": evaluator}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        found = experiment(Model(), temporary)
    for when in ("random play", "before", "after"):
        print(f"{when}: success {found[when].success_rate:.2f}")
