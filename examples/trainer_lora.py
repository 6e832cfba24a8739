"""This `transformers.Trainer` script fine-tunes DistilGPT-2 with LoRA. It never imports Tenure.

    pip install "tenure[transformers]" peft
    tenure run examples/trainer_lora.py -- --output_dir out --num_train_epochs 1

The text is Python's language reference, as the standard library ships it (copyright Python Software
Foundation, under the PSF License).
"""

from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import peft
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)


@dataclass
class Arguments(TrainingArguments):
    """The Trainer's own arguments, with two more and with defaults that suit a CPU."""

    model_name_or_path: str = "distilbert/distilgpt2"
    block_size: int = 64
    learning_rate: float = 1e-3
    per_device_train_batch_size: int = 4
    logging_steps: float = 10
    eval_strategy: str = "epoch"
    eval_on_start: bool = True


def blocks(tokenizer: Any, texts: list[str], size: int) -> Any:
    """Tokenizes the texts, joins them end to end, and cuts them into samples of `size` tokens."""
    tokens = [token for ids in tokenizer(texts, verbose=False)["input_ids"] for token in ids]
    return [{"input_ids": tokens[at : at + size]} for at in range(0, len(tokens) - size, size)]


def main() -> None:
    parser: Any = HfArgumentParser
    (arguments,) = parser(Arguments).parse_args_into_dataclasses()
    set_seed(arguments.seed)
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model_name_or_path)
    tokenizer.pad_token = tokenizer.eos_token
    base = AutoModelForCausalLM.from_pretrained(arguments.model_name_or_path)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05, fan_in_fan_out=True)
    texts = sorted(set(topics.values()))
    trainer = Trainer(
        peft.get_peft_model(base, lora),
        arguments,
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=blocks(tokenizer, texts[3:], arguments.block_size),
        eval_dataset=blocks(tokenizer, texts[:3], arguments.block_size)[:16],
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
