"""This job fine-tunes DistilBERT with LoRA: `tenure start lora_job.py -- STEPS`.

It prints the percentage of the time that passes between steps, leaving out the first few.
"""

import sys
import time

import peft
import torch
from transformers import AutoModelForSequenceClassification

import tenure

_FIRST_STEPS = 5


def train(run: tenure.Run) -> None:
    base = AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased")
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"])
    model = peft.get_peft_model(base, config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
    run.keep(model=model, optimizer=optimizer)
    within_s = between_s = left_s = 0.0
    for step in run.steps():
        entered_s = time.perf_counter()
        for tokens, labels in step.microbatches():
            step.backward(model(tokens, labels=labels).loss)
        optimizer.step()
        optimizer.zero_grad()
        if step.number > _FIRST_STEPS:
            within_s += time.perf_counter() - entered_s
            between_s += entered_s - left_s
        left_s = time.perf_counter()
    print("result", 100 * between_s / (within_s + between_s))


def data() -> torch.utils.data.TensorDataset:
    return torch.utils.data.TensorDataset(
        torch.randint(30_000, (999, 64)), torch.randint(2, (999,))
    )


def job() -> tenure.Job:
    policy = tenure.Policy(checkpoint_frozen=False)
    return tenure.Job(train=train, data=data, batch_size=8, steps=int(sys.argv[1]), policy=policy)
